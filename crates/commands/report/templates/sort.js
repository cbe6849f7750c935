
// A head sorts its table: numbers from the largest, text from the first; again, the other way.
for (const head of document.querySelectorAll("table.sorts th")) {
  head.addEventListener("click", () => {
    const body = head.closest("table").tBodies[0];
    const numeric = head.classList.contains("number");
    const was = head.getAttribute("aria-sort");
    const falls = was ? was === "ascending" : numeric;
    for (const other of head.parentNode.children) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", falls ? "descending" : "ascending");
    const order = (first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[head.cellIndex]);
      return numeric ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent);
    };
    body.append(...[...body.rows].sort((a, b) => (falls ? order(b, a) : order(a, b))));
  });
}
