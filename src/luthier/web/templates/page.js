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
