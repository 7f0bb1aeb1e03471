# Coverage-guided fuzzing, by hand. `make test` lints the targets and runs their seeds.

FUZZ_TARGETS ?= core calls migration evidence boot
# Of CPU time, for each target.
FUZZ_SECONDS ?= 600

.PHONY: fuzz
fuzz: setup
	@vm/setup.sh packages g++ procps
	RUSTC_WRAPPER='$(CURDIR)/tests/fuzz/rustc.sh' $(CARGO) build --locked --profile fuzz -p nestedsgx-fuzz --features libfuzzer
	@for target in $(FUZZ_TARGETS); do \
		tests/fuzz/run.sh $(dir $(RELEASE))fuzz/nestedsgx-fuzz $$target $(BUILD)/fuzz/$$target $(FUZZ_SECONDS) || exit; \
	done

# Removes each check in turn, or those in the files whose paths contain CHECKS.
MUTANTS_CARGO = $(CARGO) $(1) --locked --manifest-path tests/mutants/Cargo.toml
LINT_TARGETS += lint-mutants

.PHONY: mutants lint-mutants
mutants: setup
	$(call MUTANTS_CARGO,run) -- $(BUILD)/mutants $(CHECKS)

lint-mutants:
	$(CARGO) fmt --check --manifest-path tests/mutants/Cargo.toml
	$(call MUTANTS_CARGO,clippy) -- -D warnings

SOAK_MINUTES ?= 30
SOAK_REST ?= 0

.PHONY: soak
soak: all
	@$(MAKE) $(WORKLOADS)/server.app $(WORKLOADS)/4M.enclave
	tests/soak.sh $(WORKLOADS) $(SOAK_MINUTES) $(SOAK_REST)
