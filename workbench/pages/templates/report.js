for (const plot of document.querySelectorAll(".plot")) {
  const figure = JSON.parse(plot.firstElementChild.textContent);
  const toImageButtonOptions = { format: "svg", filename: plot.closest("figure").id };
  const modeBarButtons = [["toImage", "resetViews"]];
  plot.replaceChildren();
  Plotly.newPlot(plot, { ...figure, config: { responsive: true, displaylogo: false, modeBarButtons, toImageButtonOptions } });
}
