#!/usr/bin/env bash
# Builds the real Dockerfile without a Docker engine or a registry, and runs it as users do. The base is Debian
# with the Python installation of .venv in /usr/local, as in the official image. Needs root, buildah,
# debootstrap and curl, and about 25 GB.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap '"${buildah[@]}" rm --all >/dev/null; umount "$work/store/overlay" 2>/dev/null || true; rm -rf --one-file-system "$work"' EXIT
buildah=(buildah --root "$work/store" --runroot "$work/run" --storage-driver "${STORAGE_DRIVER:-overlay}")

certificates=/etc/ssl/certs/ca-certificates.crt
python_prefix=$(.venv/bin/python -c 'import sys; print(sys.base_prefix)')
if [[ $python_prefix == /usr ]]; then
    echo "image-check copies .venv's Python into the base image, so it can't be the system's. Use uv's or pyenv's." >&2
    exit 1
fi
debootstrap --variant=minbase --include=ca-certificates bookworm "$work/base" >/dev/null
cp -a --remove-destination "$python_prefix/." "$work/base/usr/local"
# The build trusts what this machine trusts, such as a proxy.
cp "$certificates" "$work/base/etc/ssl/host.crt"
base=$("${buildah[@]}" from scratch)
"${buildah[@]}" add --quiet "$base" "$work/base" /
"${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env PIP_CERT=/etc/ssl/host.crt \
    --env SSL_CERT_FILE=/etc/ssl/host.crt "$base"
"${buildah[@]}" commit --quiet --rm "$base" localhost/base
"${buildah[@]}" build --isolation chroot --pull-never --build-arg BASE_IMAGE=localhost/base -t localhost/nuclinoise .

container=$("${buildah[@]}" from --pull-never localhost/nuclinoise)
entrypoint=$("${buildah[@]}" inspect --format '{{index .OCIv1.Config.Entrypoint 0}}' localhost/nuclinoise)
# Usage: run [OPTION ...] -- WORD ...
run() {
    local options=()
    while [[ $1 != -- ]]; do options+=("$1") && shift; done
    "${buildah[@]}" run --isolation chroot "${options[@]}" "$container" -- "$entrypoint" "${@:2}"
}

sample=/runs/hovernet_det40-sample
run -- train bundles/hovernet_det40
run --workingdir "$sample" -- python -m monai.bundle run evaluate

echo "TensorBoard serves the run."
run -- timeout 60 tensorboard --logdir runs --host 127.0.0.1 --port 16006 &
curl --silent --fail --retry 25 --retry-delay 2 --retry-all-errors -o /dev/null \
    "http://127.0.0.1:16006/data/plugin/scalars/scalars?run=${sample#/runs/}/events&tag=validation/pq"
wait

# As with `docker run`, another user gets a container of their own.
container=$("${buildah[@]}" from --pull-never localhost/nuclinoise)

echo "Real data is refused without a mount for results, and trains offline under any user with one."
install -d -m 777 "$work/runs"
.venv/bin/python -c 'import sys, pathlib, nuclinoise as n; n.write_dataset(n.synthetic_sample(), pathlib.Path(sys.argv[1]))' "$work/data"
chmod -R a+rX "$work/data"
refused=$(run -v "$work/data:/data:ro" -- train hovernet_lite 2>&1 || true)
grep -F -- '-v "' <<<"$refused"
run -v "$work/data:/data:ro" -v "$work/runs:/runs" --user 4242:4242 --env HF_HUB_OFFLINE=1 -- \
    train hovernet_lite --epochs 1 --finetune_epochs 0 --tune_thresholds none
test -f "$work/runs/hovernet_lite/report.html"
echo "The image passed."
