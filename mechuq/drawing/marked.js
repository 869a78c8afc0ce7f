for (const view of document.querySelectorAll(".mechuq-check:not([data-ready])")) {
  view.dataset.ready = "";

  function choose({ target, key }) {
    const sentence = target.closest(".sentence");
    if (!sentence || (key && key !== "Enter")) return;
    const article = sentence.closest("article");
    const evidence = article.querySelector(`[data-start="${sentence.dataset.evidence}"]`);
    for (const earlier of article.querySelectorAll(".on")) earlier.classList.remove("on");
    for (const element of [sentence, evidence]) element?.classList.add("on");
    const leaning = evidence ? `It leans most on: “${evidence.textContent}”` : "";
    article.querySelector(".chosen").textContent = `This sentence's risk is ${sentence.dataset.risk}. ${leaning}`;
    if (evidence) evidence.parentElement.scrollTop = evidence.offsetTop - evidence.parentElement.clientHeight / 3;
  }

  view.addEventListener("click", choose);
  view.addEventListener("keydown", choose);
}
