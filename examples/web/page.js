import { openClassifier } from "./classifier.js";

const TOP_CLASSES = 5;
const [folder, image, status, error, preview, classes] =
  ["folder", "image", "status", "error", "preview", "classes"].map((id) => document.getElementById(id));
let classifier;

// `work` returns the status to show once it is done.
async function attempt(doing, work) {
  [status.textContent, error.textContent, image.disabled, preview.hidden] = [doing, "", true, true];
  classes.replaceChildren();
  try {
    status.textContent = await work();
  } catch (failure) {
    [status.textContent, error.textContent] = ["", failure.message ?? failure];
  }
  image.disabled = !classifier;
}

async function show(file) {
  for (const { label, probability } of (await classifier.classify(file)).slice(0, TOP_CLASSES)) {
    const row = classes.insertRow();
    row.insertCell().append(Object.assign(document.createElement("meter"), { value: probability }));
    row.insertCell().append(`${(100 * probability).toFixed(1)}%`);
    row.insertCell().append(label);
  }
  URL.revokeObjectURL(preview.src);
  [preview.src, preview.hidden] = [URL.createObjectURL(file), false];
  return `${file.name}, by ${classifier.name}:`;
}

image.addEventListener("change", () => {
  if (image.files.length) attempt("Classifying…", () => show(image.files[0]));
});
folder.value = new URLSearchParams(location.search).get("model") || folder.value;
attempt("Loading the model…", async () => {
  classifier = await openClassifier(folder.value.replace(/\/$/, ""));
  return `${classifier.name} is ready. Choose an image.`;
});
