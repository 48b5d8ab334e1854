"""LiteRT's own int8 conversion of the same networks, built again in Keras. It has no need of halka.

python micro_peer.py NAME WEIGHTS.npz SAMPLES.npz OUT.tflite

WEIGHTS has PyTorch's tensors in order. SAMPLES has `x` to calibrate on, and PyTorch's `outputs` for it.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from keras import Input, Model, layers


def main(name, weights, samples, out):
    tensors, samples = iter(np.load(weights).values()), np.load(samples)
    images = np.moveaxis(samples["x"], 1, -1)

    def filled(layer, x, *values):
        y = layer(x)
        layer.set_weights(values)
        return y

    def conv(x, stride=1):
        weight, bias = next(tensors), next(tensors)
        if weight.shape[1] < x.shape[-1]:
            return filled(layers.DepthwiseConv2D(3, padding="same"), x, weight.transpose(2, 3, 0, 1), bias)
        layer = layers.Conv2D(len(weight), weight.shape[2:], stride, "same")
        return filled(layer, x, weight.transpose(2, 3, 1, 0), bias)

    def unit(x, stride=1):
        return filled(
            layers.BatchNormalization(epsilon=1e-5), conv(x, stride), *(next(tensors) for _ in range(4))
        )

    given = Input(images.shape[1:], batch_size=1)
    x = layers.ReLU()(unit(given, 2 if name == "ds-cnn" else 1))
    for stride in [1] * 8 if name == "ds-cnn" else (1, 2, 2):
        y = layers.ReLU()(unit(x, stride))
        x = y if name == "ds-cnn" else layers.ReLU()(unit(y) + (x if stride == 1 else conv(x, stride)))
    pool = layers.AveragePooling2D(x.shape[1:3]) if name == "ds-cnn" else layers.GlobalAveragePooling2D()
    x = layers.Flatten()(pool(x))
    model = Model(given, filled(layers.Dense(10, "softmax"), x, next(tensors).T, next(tensors)))
    for image, wanted in zip(images[:8], samples["outputs"], strict=False):
        np.testing.assert_allclose(model(image[None])[0], wanted, atol=1e-3)

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    Path(out).write_bytes(converter.convert())


if __name__ == "__main__":
    main(*sys.argv[1:])
