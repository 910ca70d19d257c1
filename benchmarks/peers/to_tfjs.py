"""The official route from JAX to TF.js, unquantized. It runs in the environment of legacy-requirements.txt."""

import sys

from job import Job
from tensorflowjs.converters import convert_jax

job = Job(*sys.argv[1:])
convert_jax(job.function, job.variables, input_signatures=job.signature, model_dir=str(job.folders["none"]))
