# A spot machine that may be taken away: sky jobs launch examples/skypilot.yaml, in a clone that holds data.jsonl.
# It has not been run in a cloud.
resources:
  accelerators: L4:1
  use_spot: true

workdir: .

# A run needs a file system with locks and atomic renames, which a mounted bucket is not. So it is copied there and back.
file_mounts:
  /kept:
    name: my-luthier-runs
    mode: MOUNT

setup: pip install '.[quantization]'

# A spot machine gets too little warning to save, so a checkpoint is written and copied every five minutes.
run: |
  mkdir -p runs /kept/runs && rsync -a /kept/runs/ runs/
  keep() { rsync -r --checksum --delete-after runs/ /kept/runs/; }
  while sleep 300; do keep; done &
  luthier train data.jsonl --model Qwen/Qwen3-8B --method qlora --set checkpoints.minutes=5 --out runs/tuned --resume
  status=$?
  kill $!
  keep && exit $status
