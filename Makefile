# make            build everything into build/
# make demo       run an enclave on the simulator
# make test       lint, unit tests and the tests that boot a VM (or: lint, unit, vm-test)
# make install    copy the product to $(PREFIX)
#
# Each of these does its own set-up. A folder's rules are in its build.mk.

PREFIX ?= /usr/local
# zsh and dash leave the tilde of PREFIX=~/.local alone, and the recipes quote it.
override PREFIX := $(if $(filter ~ ~/%,$(firstword $(PREFIX))),$(HOME)$(PREFIX:~%=%),$(PREFIX))
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nestedsgx

BUILD := build
BIN := $(BUILD)/bin
LIB := $(BUILD)/lib/nestedsgx
RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
CARGO := cargo

# Debian's kernel, unpacked by set-up: vmlinuz, config, release, modules/ and headers/.
KERNEL_DIR := $(CACHE)/kernel
KERNEL_HEADERS := $(KERNEL_DIR)/headers
# What the kernel's selftests need of its source, unpacked by the target `kernel-source`.
KERNEL_SOURCE := $(CACHE)/kernel-source

# Set-up links Debian's Rust here if the one on PATH is missing or too old. Tests and demos
# are root in their guest, where they need the tools that a user's PATH leaves out.
export PATH := $(CURDIR)/$(BUILD)/toolchain:$(PATH):/usr/sbin:/sbin
# A test or demo that names no machine must not get the user's own.
export XDG_STATE_HOME := $(CURDIR)/$(BUILD)/state
export NESTEDSGX := $(CURDIR)/$(BIN)/nestedsgx

# Each build.mk appends to these.
APT_PACKAGES := ca-certificates gcc libc6-dev xz-utils
TEST_APT_PACKAGES := bsdutils git perl-base procps shellcheck
BUILD_TARGETS :=
LINT_TARGETS := lint-workspace lint-shell
UNIT_TARGETS := unit-workspace
VM_TARGETS :=
RELEASE_PACKAGES :=
DEMO_TARGETS :=

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
MAKEFLAGS += --no-print-directory

include $(sort $(wildcard */build.mk)) tests/fuzz/fuzz.mk

# Last, so that the unit tests have built what it needs by then.
VM_TARGETS += vm-workspace vm-system

.PHONY: test-programs vm-system
test-programs: products $(TEST_PROGRAMS)

vm-system: $(TEST_PROGRAMS)
	$(CARGO) run --locked -p nestedsgx-system-tests

.PHONY: all setup test-setup kernel-source products release-packages demo test lint unit vm-test install uninstall \
	clean lint-workspace lint-shell unit-workspace vm-workspace FORCE

# A second make, because rules may read files that set-up creates.
all: setup
	@$(MAKE) products

products: $(BUILD_TARGETS)

# In one call, since cargo builds a dependency again for each new set of features.
release-packages:
	$(CARGO) build --locked --release $(addprefix -p ,$(sort $(RELEASE_PACKAGES)))

setup:
	@vm/setup.sh packages $(sort $(APT_PACKAGES))
	@vm/setup.sh rust $(BUILD)/toolchain
	@vm/setup.sh kernel '$(KERNEL_DIR)'

test-setup: setup
	@vm/setup.sh packages $(sort $(TEST_APT_PACKAGES))

kernel-source:
	@vm/setup.sh kernel-source '$(KERNEL_SOURCE)'

demo: all
	@$(MAKE) $(DEMO_TARGETS)

TALLY = MAKE='$(MAKE)' .ci/tally $(BUILD)/test-logs

test: test-setup all
	@$(TALLY) $(VM_TARGETS) --beside $(UNIT_TARGETS) $(LINT_TARGETS)

lint: test-setup
	@$(TALLY) $(LINT_TARGETS)

unit: test-setup all
	@$(TALLY) $(UNIT_TARGETS)

vm-test: test-setup all
	@$(TALLY) $(VM_TARGETS)

lint-workspace:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

lint-shell:
	find . \( -name target -o -name .git -o -path ./$(BUILD) \) -prune -o -name '*.sh' -print0 \
		| xargs -0 shellcheck -x .ci/run .ci/tally packaging/debian/*.preinst

# A Rust test that boots a VM has `in_vm` in its name or in its module's.
unit-workspace:
	$(CARGO) test --locked --workspace --no-fail-fast -- --skip in_vm

vm-workspace:
	$(CARGO) test --locked --workspace --no-fail-fast --tests -- in_vm --test-threads=1

KEEP_FIRMWARE = LIBRARY='$(DESTDIR)$(PREFIX)/lib/nestedsgx' packaging/keep-firmware.sh

install: all
	$(KEEP_FIRMWARE)
	install -D -m 755 $(BIN)/nestedsgx '$(DESTDIR)$(PREFIX)/bin/nestedsgx'
	rm -rf '$(DESTDIR)$(PREFIX)/lib/nestedsgx'
	install -d '$(DESTDIR)$(PREFIX)/lib/nestedsgx'
	cp -RL $(LIB)/. '$(DESTDIR)$(PREFIX)/lib/nestedsgx'
	chmod -R u=rwX,go=rX '$(DESTDIR)$(PREFIX)/lib/nestedsgx'

uninstall:
	$(KEEP_FIRMWARE)
	rm -rf '$(DESTDIR)$(PREFIX)/bin/nestedsgx' '$(DESTDIR)$(PREFIX)/lib/nestedsgx'

clean:
	rm -rf $(BUILD) target */target
