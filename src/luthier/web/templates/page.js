// The server cannot know the viewer's time zone, so it sends Unix seconds.
customElements.define("local-time", class extends HTMLElement {
  static observedAttributes = ["at"];

  attributeChangedCallback() {
    const moment = new Date(1000 * Number(this.getAttribute("at")));
    const day = moment.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
    const seconds = this.classList.contains("exact") ? { second: "2-digit" } : {};
    const root = this.shadowRoot ?? this.attachShadow({ mode: "open" });
    root.textContent = moment.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", ...seconds });
  }
});

// A reload returns to the run in the address, which someone who has gone back to the form does not want.
document.addEventListener("click", (event) => {
  if (event.target.closest('[data-tab-id="new"]')) history.replaceState(null, "", location.pathname);
});

// Gradio would refuse a large file with a toast that passes, so it is refused here first, beside its box.
for (const kind of ["change", "drop"]) {
  document.addEventListener(kind, (event) => {
    const box = event.target.closest?.(".upload");
    const files = event.dataTransfer?.files ?? event.target.files;
    if (!box || !files?.length) return;
    const megabytes = Number(box.className.match(/limit-(\d+)/)[1]);
    const large = [...files].find((file) => file.size > megabytes * 2 ** 20);
    if (box.nextElementSibling?.matches(".too-large")) box.nextElementSibling.remove();
    if (!large) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    const problem = Object.assign(document.createElement("p"), { className: "too-large", role: "alert" });
    problem.textContent = `${large.name}: is over the limit of ${megabytes} MB. ` +
      "Put it into the workspace and choose it below, or start luthier ui with a higher --upload-mb.";
    box.after(problem);
    if (kind === "change") event.target.value = "";
  }, true);
}

document.addEventListener("click", async (event) => {
  if (!event.target.matches("button.copy")) return;
  const snippet = event.target.parentElement.nextElementSibling;
  getSelection().selectAllChildren(snippet);  // Without HTTPS there is no clipboard, and this is left to copy.
  await navigator.clipboard?.writeText(snippet.textContent);
  if (navigator.clipboard) event.target.textContent = "Copied";
});

document.addEventListener("input", (event) => {
  if (!event.target.matches(".accept input")) return;
  const [least, share, right] = JSON.parse(event.target.dataset.rows)[event.target.value];
  const percent = (value, digits = 0) => `${(100 * value).toFixed(digits)}%`;
  event.target.nextElementSibling.textContent =
    `${percent(least)}: that is ${percent(share)} of the rows, and ${percent(right, 1)} of them are right.`;
});
