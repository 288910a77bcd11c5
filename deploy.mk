# Tests of the chart, the alerts and the Dockerfile. Their programs go into .tools/deploy.

DEPLOY_TOOLS := .tools/deploy
KUBERNETES := 1.34.3
HELM := 4.2.0
GRPCURL := 1.9.3
DOCKERFILE_UTILS := 0.16.3

KUBERNETES_STAMP := $(DEPLOY_TOOLS)/kubernetes/.installed-$(KUBERNETES)-$(HELM)-$(GRPCURL)
PROMETHEUS_STAMP := $(DEPLOY_TOOLS)/prometheus/.installed
LINTER_STAMP := $(DEPLOY_TOOLS)/linter/.installed-$(DOCKERFILE_UTILS)

# With package lists of its own, apt needs no root and changes nothing outside the folder.
PRIVATE_APT = apt-get -qq -o Dir::State::Lists="$$PWD/lists" -o Dir::Cache="$$PWD/cache"
deploy_needs = @command -v $(1) >/dev/null || \
	{ echo "make test-deploy needs $(1) on PATH, to install $(2)" >&2; exit 1; }

.PHONY: deploy-tools test-deploy

deploy-tools: $(KUBERNETES_STAMP) $(PROMETHEUS_STAMP) $(LINTER_STAMP)

# Two at once, but for the real scheduler, and for the drill, whose Prometheus must not miss a beat.
ALONE := tests/chart/test_running_pod.py tests/chart/test_drill.py
test-deploy: install deploy-tools
	$(BIN)/python $(PYTEST_RUNS) '--numprocesses 2 --dist loadfile $(ALONE:%=--ignore %) tests/chart' \
		'$(ALONE)' -- $(ARGS)

$(KUBERNETES_STAMP):
	$(call deploy_needs,micromamba,helm and grpcurl and a kube-apiserver from conda-forge)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels -c conda-forge \
		kubernetes-server=$(KUBERNETES) kubernetes-client=$(KUBERNETES) kubernetes-helm=$(HELM) etcd \
		grpcurl=$(GRPCURL)
	touch $@

# conda-forge's Prometheus has no promtool. Newer Debian releases package it separately.
$(PROMETHEUS_STAMP):
	$(call deploy_needs,apt-get,Prometheus and promtool)
	rm -rf $(@D) && mkdir -p $(@D)/lists/partial $(@D)/cache
	cd $(@D) && $(PRIVATE_APT) update && for program in prometheus promtool; do \
		test -x usr/bin/$$program || \
		{ $(PRIVATE_APT) download $$program && dpkg-deb -x $${program}_*.deb .; } || exit 1; \
	done && rm -rf lists cache *.deb
	touch $@

$(LINTER_STAMP):
	$(call deploy_needs,npm,a Dockerfile linter)
	npm install --silent --no-save --ignore-scripts --prefix $(@D) dockerfile-utils@$(DOCKERFILE_UTILS)
	touch $@
