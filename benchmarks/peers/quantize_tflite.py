"""Google's quantizer on a float model: FLOAT.tflite EXAMPLES.npz OUT.tflite BITS block|channel ALGORITHM

It pins its own LiteRT, so it runs in an environment of its own. Only its dense layers take blocks or an algorithm.
"""

import sys

import numpy as np
from litert_quantizer import qtyping, quantizer

source, examples, out, bits, grouping, algorithm = sys.argv[1:]
by_channel = qtyping.QuantGranularity.CHANNELWISE
granularity = qtyping.QuantGranularity.BLOCKWISE_32 if grouping == "block" else by_channel
layers = qtyping.TFLOperationName

job = quantizer.Quantizer(source)
job.add_dynamic_config(".*", layers.ALL_SUPPORTED, int(bits), by_channel)
if algorithm == "OCTAV":  # the one that convolutions take too
    job.add_dynamic_config(".*", layers.CONV_2D, int(bits), by_channel, algorithm)
job.add_dynamic_config(".*", layers.EMBEDDING_LOOKUP, int(bits), granularity)
job.add_dynamic_config(".*", layers.FULLY_CONNECTED, int(bits), granularity, algorithm)
statistics = None
if job.need_calibration:
    arrays = dict(np.load(examples))
    calls = [dict(zip(arrays, (x[None] for x in row), strict=True)) for row in zip(*arrays.values(), strict=True)]
    statistics = job.calibrate({"serving_default": calls})
job.quantize(statistics).export_model(out, overwrite=True)
