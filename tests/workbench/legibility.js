// The faults in a page's text: too small, cut off by its figure's edge, or lying on another label.
() => {
  const faults = [];
  const say = (node, fault) => faults.push(`${node.closest("figure")?.id}: "${node.textContent.slice(0, 30)}" ${fault}`);
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode.parentElement;
    if (!walker.currentNode.data.trim() || !node.checkVisibility() || node.closest("#js-plotly-tester")) continue;
    const matrix = node.closest("text")?.getScreenCTM();
    const size = parseFloat(getComputedStyle(node).fontSize) * (matrix ? Math.hypot(matrix.a, matrix.b) : 1);
    if (size < 9.95) say(node, `is ${size.toFixed(1)} px`);
  }
  const corners = (node) => {
    // The box has the font's leading around the letters.
    const box = node.getBBox(), lead = 0.2 * parseFloat(getComputedStyle(node).fontSize);
    const [left, right, top, bottom] = [box.x + 0.5, box.x + box.width - 0.5, box.y + lead, box.y + box.height - lead];
    const points = [[left, top], [right, top], [right, bottom], [left, bottom]];
    return points.map(([x, y]) => new DOMPoint(x, y).matrixTransform(node.getScreenCTM()));
  };
  const parted = (a, b) => a.some((p, i) => {
    const q = a[(i + 1) % 4];
    return b.every((r) => (q.x - p.x) * (r.y - p.y) - (q.y - p.y) * (r.x - p.x) <= 0);
  });
  for (const plot of document.querySelectorAll(".plot")) {
    const edge = plot.getBoundingClientRect();
    const labels = [...plot.querySelectorAll("text")].filter((node) => node.textContent.trim() && node.checkVisibility());
    const shapes = labels.map(corners);
    shapes.forEach((shape, i) => {
      if (shape.some((p) => p.x < edge.left - 1 || p.x > edge.right + 1 || p.y < edge.top - 1 || p.y > edge.bottom + 1))
        say(labels[i], "is cut off");
      const other = shapes.findIndex((earlier, j) => j < i && !parted(shape, earlier) && !parted(earlier, shape));
      if (other >= 0) say(labels[i], `lies on "${labels[other].textContent.slice(0, 30)}"`);
    });
  }
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  return faults;
}
