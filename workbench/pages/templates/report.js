const plots = document.querySelectorAll(".plot");

// On a phone a figure keeps its layout and shrinks as a whole, as it would in print.
function fit() {
  for (const plot of plots) {
    const scale = Math.min(1, plot.parentElement.clientWidth / plot.offsetWidth);
    plot.style.transform = scale < 1 ? `scale(${scale})` : "";
    plot.parentElement.style.height = `${plot.offsetHeight * scale}px`;
  }
}

const drawn = [...plots].map((plot) => {
  const figure = JSON.parse(plot.firstElementChild.textContent);
  const toImageButtonOptions = { format: "svg", filename: plot.closest("figure").id };
  plot.replaceChildren();
  return Plotly.newPlot(plot, { ...figure, config: { responsive: true, displaylogo: false, toImageButtonOptions } });
});
Promise.all(drawn).then(fit);
addEventListener("resize", fit);
