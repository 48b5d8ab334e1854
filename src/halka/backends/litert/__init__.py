"""LiteRT and TensorFlow Lite Micro: all-integer .tflite files for microcontrollers and watches."""
