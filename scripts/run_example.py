"""Sets up a virtual environment and trains a small Llama both ways. Other arguments go to the example."""

import environment

options, rest = environment.parser(__doc__).parse_known_args()
environment.run(environment.prepare(options.stack, "transformers"), "examples/train_llama.py", *rest)
