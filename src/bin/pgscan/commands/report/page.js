// A click on a heading sorts its table: numbers in descending order, text in ascending order.
// A second click reverses the order.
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

// The filter shows only the rows and maps whose name, or a partition's name, has its text.
// It also hides each section in which nothing is left.
document.querySelector("#filter").addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  const items = "tbody tr, article";
  for (const item of document.querySelectorAll(items)) {
    const lists = [...item.querySelectorAll("details")];
    const partitions = lists.find((it) => it.firstChild.textContent === "Partitions");
    const names = [item.querySelector("a, span, h3"), partitions?.lastChild];
    item.hidden = !names.some((it) => it?.textContent.toLowerCase().includes(wanted));
  }
  for (const section of document.querySelectorAll("section")) {
    const own = [...section.querySelectorAll(items)];
    section.hidden = own.length > 0 && own.every((item) => item.hidden);
  }
});
