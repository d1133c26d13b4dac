// Sends chosen or dropped files to the server. The server opens no path that a browser names.
"use strict";

(() => {
  // Dash reuses elements from one page to the next, so the zone is looked up at each event.
  const zoneOf = (event) => event.target.closest?.(".drop, .picker");

  function post(address, body, say, then) {
    const request = new XMLHttpRequest();
    request.upload.onprogress = ({ loaded, total }) => say(`Sending: ${Math.round((100 * loaded) / total)}%`);
    request.onerror = () => say("That could not be sent. Choose files, not a folder, and see that the server still runs.");
    request.onload = () => {
      say(request.status === 200 ? "" : request.responseText);
      if (request.status === 200) then(JSON.parse(request.response));
    };
    request.open("POST", address);
    request.setRequestHeader("X-Requested-With", "gpuscope");
    request.send(body);
  }

  function send(zone, files) {
    if (!files.length) return;
    const say = (words) => (zone.querySelector("[role=status]").textContent = words);
    const form = new FormData();
    for (const file of files) form.append("file", file);
    const { field } = zone.dataset;
    if (field) post(`upload?${new URLSearchParams({ field })}`, form, say, ({ value }) => gpuscope.update({ [field]: value }, "page"));
    else post("upload", form, say, ({ run }) => open(run));
  }

  // Nothing that was entered for the last run is kept.
  function open(run) {
    const cleared = [...new URLSearchParams(location.search).keys()].map((name) => [name, null]);
    gpuscope.update({ ...Object.fromEntries(cleared), ...(run ? { run } : { view: "runs" }) }, "page");
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    const zone = zoneOf(event);
    if (button?.dataset.remove) {
      const say = (words) => words && (button.textContent = words);
      return post(`remove?${new URLSearchParams({ run: button.dataset.remove })}`, null, say, () => open(null));
    }
    if (!button || !zone) return;
    if (button.matches(".quiet")) return gpuscope.update({ [zone.dataset.field]: null }, "page");
    const multiple = zone.dataset.kind !== "file" || zone.dataset.field === "config";
    const picker = Object.assign(document.createElement("input"), { type: "file", multiple });
    picker.addEventListener("change", () => send(zone, picker.files));
    picker.click();
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      const zone = zoneOf(event);
      if (!zone) return;
      event.preventDefault();
      zone.classList.toggle("over", type === "dragover");
      if (type === "drop") send(zone, event.dataTransfer.files);
    });
  }
})();
