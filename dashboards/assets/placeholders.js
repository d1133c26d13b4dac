// An empty field hints at the value that the answer beside it used.
"use strict";

gpuscope.widget("[data-hints]", (element) => {
  const hints = JSON.parse(element.dataset.hints);
  for (const input of document.querySelectorAll(".field input[placeholder]")) {
    input.dataset.hint ??= input.placeholder;
    input.placeholder = hints[input.closest(".field").ariaLabel] ?? input.dataset.hint;
  }
});
