"""`make bench`: every benchmark that a CPU can run, each in a process of its own. Options go to all of them."""

import subprocess
import sys

failed = []
for name in ("embedding", "onnx", "zero_shot", "knn", "grid", "store_read", "scale", "workers"):
    print(f"\n## benchmarks.{name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]]).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
