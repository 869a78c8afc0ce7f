for (const view of document.querySelectorAll(".mechuq-check:not([data-ready])")) {
  view.dataset.ready = "";

  function choose(event) {
    const sentence = event.target.closest(".sentence");
    if (!sentence || (event.key && !["Enter", " "].includes(event.key))) return;
    event.preventDefault(); // Space would scroll the page
    const article = sentence.closest("article"), note = article.querySelector(".chosen");
    const evidence = article.querySelector(`[data-start="${sentence.dataset.evidence}"]`);
    for (const earlier of article.querySelectorAll(".on")) earlier.classList.remove("on");
    for (const element of [sentence, evidence]) element?.classList.add("on");
    const relation = sentence.querySelector(".contradicted") ? "It seems to contradict" : "It leans most on";
    const leaning = evidence ? `${relation}: “${evidence.textContent}”` : "";
    note.textContent = `This sentence's risk is ${sentence.dataset.risk}. ${leaning}`;
    if (evidence) evidence.parentElement.scrollTop = evidence.offsetTop - evidence.parentElement.clientHeight / 3;
    // The note sticks to the foot of the screen, where it must not cover its sentence.
    sentence.style.scrollMarginBottom = `${note.offsetHeight + 8}px`;
    sentence.scrollIntoView({ block: "nearest" });
  }

  view.addEventListener("click", choose);
  view.addEventListener("keydown", choose);
}
