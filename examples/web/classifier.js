// An image classifier from a folder that `halka compress` wrote, run by onnxruntime-web.
import { huggingFaceSteps, preprocess, timmSteps } from "./preprocess.js";

const RUNTIME = "./node_modules/onnxruntime-web/dist/ort.wasm.bundle.min.mjs";

export async function openClassifier(folder) {
  const task = await readJson(`${folder}/halka_task.json`);
  if (task.kind !== "image-classification") {
    throw new Error(`${task.name} is not an image classifier from timm or Hugging Face: its task is ${task.kind}.`);
  }
  const steps = await readSteps(folder, task);
  const independent = (await readJson(`${folder}/config.json`)).problem_type === "multi_label_classification";

  const ort = await import(RUNTIME).catch(failing("onnxruntime-web did not load. Run npm install beside index.html."));
  const bytes = await (await read(`${folder}/model.onnx`)).arrayBuffer();
  const session = await ort.InferenceSession.create(bytes).catch(failing("onnxruntime-web cannot open model.onnx."));
  const [[input], [output]] = [session.inputMetadata, session.outputMetadata];
  if (input.type !== "float32" || output.type !== "float32") {
    throw new Error("model.onnx has 8-bit inputs or outputs. Compress the model without the recipe's io setting.");
  }

  // Every class of a File or Blob, the likeliest first.
  async function classify(file) {
    const options = { colorSpaceConversion: "none" }; // Pillow ignores colour profiles too
    const image = await createImageBitmap(file, options).catch(failing("This browser cannot read that file as an image."));
    const pixels = new ort.Tensor("float32", preprocess(image, steps), [1, 3, ...steps.size]);
    const outputs = await session.run({ [input.name]: pixels }).catch(failing("The model failed on this image."));
    const logits = Array.from(outputs[output.name].data);
    return (independent ? logits.map(sigmoid) : softmax(logits))
      .map((probability, index) => ({ label: task.labels[index], probability }))
      .sort((a, b) => b.probability - a.probability);
  }
  return { name: task.name, classify };
}

export async function readSteps(folder, { name, processor }) {
  if (processor?.type === "timm") return timmSteps(processor.config);
  if (processor?.type === "image-processor") return huggingFaceSteps(await readJson(`${folder}/preprocessor_config.json`));
  throw new Error(`The folder does not say how to preprocess images for ${name}.`);
}

async function read(address) {
  const advice = `Cannot read ${address}. The model folder must be an output of halka compress, served with this page.`;
  const response = await fetch(address).catch(failing(advice));
  if (!response.ok) throw new Error(`${advice} (HTTP ${response.status})`);
  return response;
}

async function readJson(address) {
  return (await read(address)).json().catch(failing(`${address} is not valid JSON.`));
}

function failing(message) {
  return (cause) => Promise.reject(new Error(`${message} (${cause.message ?? cause})`));
}

function sigmoid(logit) {
  return 1 / (1 + Math.exp(-logit));
}

function softmax(logits) {
  const highest = logits.reduce((a, b) => Math.max(a, b));
  const weights = logits.map((logit) => Math.exp(logit - highest));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}
