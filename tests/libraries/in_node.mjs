// Prints what a pipeline of transformers.js answers. Arguments: its task, an output folder, and a call as JSON.
import { pipeline } from "@huggingface/transformers";
import { readFileSync } from "node:fs";

const [task, folder, call] = process.argv.slice(2);
const run = await pipeline(task, folder, { dtype: "fp32", subfolder: "" });
const inputs = JSON.parse(readFileSync(call, "utf8"));
if (task === "automatic-speech-recognition") inputs[0] = Float32Array.from(inputs[0]);
const answer = await run(...inputs);
console.log(JSON.stringify(answer.tolist?.() ?? answer));
