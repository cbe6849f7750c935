// Runs at the end of a report in a browser, and puts what it finds in place of the page.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const texts = (selector, root) => all(selector, root).map((node) => node.textContent);
const table = all("table.sorts").find((candidate) => texts("th", candidate).includes("outcomes"));
const sorted = (name) => {
  const head = all("th", table).find((header) => header.textContent === name);
  head.querySelector("button").click();
  return [...table.tBodies[0].rows].map((row) => row.cells[head.cellIndex].textContent);
};
const style = getComputedStyle(document.body);
const found = {
  title: document.title,
  scripts: document.scripts.length,
  loads: all("img, link, iframe, [src], [href]").length,
  verdicts: texts(".verdict"),
  sections: texts("h2"),
  lefts: all(".verdict").map((node) => node.getBoundingClientRect().left),
  overflows: document.documentElement.scrollWidth > innerWidth,
  lines: texts(".listing code"),
  shades: new Set(all(".listing td:last-child").map((cell) => getComputedStyle(cell).backgroundColor)).size,
  charts: texts("figcaption"),
  commands: texts("pre"),
  sorts: [sorted("kernel"), sorted("kernel"), sorted("trials"), sorted("trials")],
  colours: [style.color, style.backgroundColor].map((colour) => Number(colour.match(/\d+/)[0])),
};
const hex = [...new TextEncoder().encode(JSON.stringify(found))].map((byte) => byte.toString(16).padStart(2, "0"));
document.documentElement.textContent = `FOUND ${hex.join("")} END`;
