// Sends dropped files to the server. The server opens no path that a browser names.
"use strict";

gpuscope.widget(".drop", (zone) => {
  const say = (words) => (zone.querySelector("[role=status]").textContent = words);

  function send(files) {
    if (!files.length) return;
    const form = new FormData();
    for (const file of files) form.append("file", file);
    const request = new XMLHttpRequest();
    request.upload.onprogress = ({ loaded, total }) => say(`Sending: ${Math.round((100 * loaded) / total)}%`);
    request.onerror = () => say("That could not be sent. Choose files, not a folder, and see that the server still runs.");
    request.onload = () => {
      if (request.status === 200) gpuscope.update({ view: null, run: JSON.parse(request.response).run }, "page");
      else say(request.responseText);
    };
    request.open("POST", "upload");
    request.setRequestHeader("X-Requested-With", "gpuscope");
    request.send(form);
  }

  zone.querySelector("button").addEventListener("click", () => {
    const picker = Object.assign(document.createElement("input"), { type: "file", multiple: true });
    picker.addEventListener("change", () => send(picker.files));
    picker.click();
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    zone.addEventListener(type, (event) => {
      event.preventDefault();
      zone.classList.toggle("over", type === "dragover");
      if (type === "drop") send(event.dataTransfer.files);
    });
  }
});
