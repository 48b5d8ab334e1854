// timm's and Hugging Face's preprocessing: resize, crop the centre, normalize. Sizes are [height, width].

const FILTERS = {
  bilinear: { reach: 1, weight: (x) => Math.max(0, 1 - x) },
  bicubic: { reach: 2, weight: (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - x / 2) * x - 4) * x + 2 : 0) },
};
// Other processors have steps of their own, which their settings do not show.
const KNOWN_PROCESSORS = /^(Beit|Bit|CLIP|ConvNext|DeiT|MobileNetV[12]|Siglip|ViT)ImageProcessor(Fast|Pil)?$/;

export function timmSteps({ input_size: [channels, ...size], crop_pct, crop_mode, interpolation, mean, std }) {
  if (channels !== 3) unsupported(`${channels}-channel images`);
  if (crop_mode === "border") unsupported("the crop mode border");
  const uncropped = size.map((side) => Math.floor(side / crop_pct));
  if (crop_mode !== "squash" && size[0] !== size[1]) unsupported("a centre crop that is not square");
  return {
    resize: crop_mode === "squash" ? () => uncropped : shorterSide(uncropped[0]),
    filter: FILTERS[interpolation] ?? unsupported(`${interpolation} interpolation`),
    margin: (spare) => Math.floor(spare / 2) + (spare % 4 === 3), // Python rounds halves to even
    rescale: 1 / 255,
    size,
    mean,
    std,
  };
}

export function huggingFaceSteps(config) {
  const { image_processor_type: type, size: { shortest_edge: edge, height, width } = {}, crop_size: crop } = config;
  if (!KNOWN_PROCESSORS.test(type)) unsupported(type);
  let resize = edge ? shorterSide(edge) : () => [height, width];
  let size = config.do_center_crop ? [crop.height, crop.width] : [height, width];
  if (type.startsWith("ConvNext")) {
    size = [edge, edge];
    resize = edge < 384 ? shorterSide(Math.floor(edge / config.crop_pct)) : () => size;
  }
  if (!config.do_resize || !size[0]) unsupported("images of no fixed size");
  return {
    resize,
    filter: { 2: FILTERS.bilinear, 3: FILTERS.bicubic }[config.resample] ?? unsupported(`resample=${config.resample}`),
    margin: (spare) => Math.floor(spare / 2),
    rescale: config.do_rescale ? config.rescale_factor : 1,
    size,
    mean: config.do_normalize ? [0, 1, 2].map((i) => config.image_mean[i] ?? config.image_mean) : [0, 0, 0],
    std: config.do_normalize ? [0, 1, 2].map((i) => config.image_std[i] ?? config.image_std) : [1, 1, 1],
  };
}

// An ImageBitmap as the model's input: a Float32Array of [3, height, width].
export function preprocess(image, { resize, filter, margin, rescale, size, mean, std }) {
  const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
  canvas.fillStyle = "white";
  canvas.fillRect(0, 0, image.width, image.height);
  canvas.drawImage(image, 0, 0);
  let pixels = canvas.getImageData(0, 0, image.width, image.height);

  const resized = resize([image.height, image.width]);
  for (const axis of [1, 0]) {
    if (resized[axis] < size[axis]) unsupported("a crop that is larger than the resized image");
    pixels = resizeRows(pixels, filter, resized[axis], margin(resized[axis] - size[axis]), size[axis]);
  }
  const area = size[0] * size[1];
  return Float32Array.from({ length: 3 * area }, (_, i) => {
    const channel = Math.floor(i / area);
    return (pixels.data[4 * (i % area) + channel] * rescale - mean[channel]) / std[channel];
  });
}

// Resizes each row to `length` as Pillow does, keeps `count` pixels from `start`, and transposes.
// A canvas can scale, but with filters of its own, which change the model's answers.
function resizeRows({ data, width, height }, { reach, weight }, length, start, count) {
  const result = new ImageData(height, count);
  const scale = width / length;
  const spread = Math.max(scale, 1);
  for (let x = 0; x < count; x++) {
    const centre = (start + x + 0.5) * scale;
    const first = Math.max(0, Math.round(centre - reach * spread));
    const end = Math.min(width, Math.round(centre + reach * spread));
    const weights = Array.from({ length: end - first }, (_, i) => weight(Math.abs(first + i + 0.5 - centre) / spread));
    const total = weights.reduce((a, b) => a + b);
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < 3; channel++) {
        let sum = 0;
        for (let i = 0; i < weights.length; i++) sum += weights[i] * data[4 * (y * width + first + i) + channel];
        result.data[4 * (x * height + y) + channel] = Math.round(sum / total);
      }
    }
  }
  return result;
}

function shorterSide(length) {
  return (sides) => sides.map((side) => Math.floor((length * side) / Math.min(...sides)));
}

function unsupported(what) {
  throw new Error(`This model's preprocessing uses ${what}, which preprocess.js does not implement.`);
}
