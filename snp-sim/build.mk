SIM_CARGO = --locked --manifest-path snp-sim/Cargo.toml --target-dir snp-sim/target

APT_PACKAGES += binutils
BUILD_TARGETS += $(LIB)/snp-sim
LINT_TARGETS += lint-sim
UNIT_TARGETS += unit-sim

.PHONY: lint-sim unit-sim

$(LIB)/snp-sim: FORCE
	$(CARGO) build $(SIM_CARGO) --release -p nestedsgx-snp-sim
	mkdir -p $(@D)
	objcopy -O binary snp-sim/target/release/snp-sim $@

lint-sim:
	cd snp-sim && $(CARGO) fmt --check
	$(CARGO) clippy $(SIM_CARGO) --bins --lib --tests -p nestedsgx-snp-model -- -D warnings
	$(CARGO) clippy $(SIM_CARGO) -p nestedsgx-snp-sim -- -D warnings

unit-sim:
	$(CARGO) test $(SIM_CARGO) -p nestedsgx-snp-model -- --skip in_vm
