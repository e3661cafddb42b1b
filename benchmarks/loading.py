"""The peak memory of loading a checkpoint, over the size of its weights."""

import subprocess
import sys

SCRIPT = """
import resource, sys, jax, huggingface_hub, fnn
jax.numpy.zeros(1).block_until_ready()
for file in "config.json", "model.safetensors":
    huggingface_hub.hf_hub_download(sys.argv[1], file)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
_, params, _ = fnn.models.pretrained(sys.argv[1], repeat=sys.argv[2] == "True")
grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
print(f"{sys.argv[1]}, repeat={sys.argv[2]}: {size / 1e6:.0f} MB, peak {grown / size:.2f}x")
"""

for name in "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2":
    for repeat in "False", "True":
        subprocess.run([sys.executable, "-c", SCRIPT, name, repeat], check=True)
