ARG SGLANG_VERSION=1.0.1
ARG SGLANG_IMAGE=lmsysorg/sglang:v${SGLANG_VERSION}

FROM python:3.12-slim AS wheel
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY smg_grpc_servicer ./smg_grpc_servicer
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

# The router's sidecar, which has neither SGLang nor torch: docker build --target relay
FROM python:3.12-slim AS relay
COPY --from=wheel /wheels /wheels
RUN python3 -m pip install --no-cache-dir /wheels/*.whl
USER 65532:65532
EXPOSE 29002
ENTRYPOINT ["smg-servicer", "relay"]

FROM ${SGLANG_IMAGE}
# The base has no bytecode and our user cannot write any, so each process would compile its imports.
# SGLang may lie outside site-packages. Some packages hold files that are not Python 3, which is
# why the result is judged by SGLang's bytecode and not by the exit code.
RUN sglang="$(python3 -P -c 'import importlib.util as u; print(*u.find_spec("sglang").submodule_search_locations)')" \
    && { python3 -m compileall -qq -j 0 "$sglang" $(python3 -c 'import site; print(*site.getsitepackages())') || true; } \
    && ls "$sglang"/srt/__pycache__/server_args.*.pyc
COPY --from=wheel /wheels /wheels
# The base may hold the PyPI distribution of the same name. At an equal version, pip would keep it.
RUN python3 -m pip uninstall --yes --break-system-packages smg-grpc-servicer \
    && python3 -m pip install --no-cache-dir --break-system-packages "$(ls /wheels/*.whl)[tracing]"
# FlashInfer makes links inside its own package at run time, which only root could do.
RUN find "$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
    -type d -path '*/flashinfer_cubin/cubins*' -exec chmod 1777 {} +
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache smg

# Numeric, so that a kubelet can verify runAsNonRoot.
USER 10001:10001
# Models and compiled kernels all go under /cache. torch needs USER if the uid is overridden.
ENV HOME=/cache HF_HOME=/cache/huggingface USER=smg
WORKDIR /
# Fails the build if only root can run the base's Python.
RUN smg-servicer --version

EXPOSE 30000 30001 30002
# Docker has one check for both purposes. The empty service waits for warm-up and rides out a stall.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["smg-servicer", "probe", "--local", "--service="]
# No shell and no init: as pid 1 the supervisor gets SIGTERM, and it reaps orphans itself.
ENTRYPOINT ["smg-servicer", "serve", "--host=0.0.0.0"]
