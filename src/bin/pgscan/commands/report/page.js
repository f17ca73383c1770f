// A click on a heading sorts its table: numbers from the greatest, text from A, and then the reverse.
for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const isNumber = heading.classList.contains("number");
    const descends = heading.ariaSort ? heading.ariaSort === "ascending" : isNumber;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = descends ? "descending" : "ascending";

    const cell = (row) => row.cells[heading.cellIndex];
    const ascending = isNumber
      ? (a, b) => cell(a).dataset.value - cell(b).dataset.value
      : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent);
    const body = heading.closest("table").tBodies[0];
    body.append(...[...body.rows].sort((a, b) => (descends ? ascending(b, a) : ascending(a, b))));
  });
}

// The filter keeps the rows and maps whose name, or the name of one of whose partitions, has its text.
document.querySelector("#filter").addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const item of document.querySelectorAll("tbody tr, article")) {
    item.hidden = !item.firstElementChild.textContent.toLowerCase().includes(wanted);
  }
});
