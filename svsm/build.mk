# The firmware (svsm.bin), the stub that starts Linux or OVMF (stub.bin), and the IGVM file with both.

SVSM_TARGET := $(abspath $(or $(CARGO_TARGET_DIR),svsm/target))
SVSM_CARGO = $(CARGO) $(1) --locked --manifest-path svsm/Cargo.toml --target-dir '$(SVSM_TARGET)'
# One package at a time, so that no image gets a feature that only another package wants.
SVSM_PACKAGES := nestedsgx-svsm nestedsgx-stub nestedsgx-ghcb nestedsgx-svsm-core nestedsgx-ovmf \
	nestedsgx-igvm
# Nothing in the user's environment or Cargo configuration may change the images.
# The C compiler is for `ring`.
SVSM_IMAGE = env -u CFLAGS -u HOST_CFLAGS -u TARGET_CFLAGS CC=gcc \
	RUSTC_WRAPPER='$(CURDIR)/svsm/rustc.sh' CARGO_ENCODED_RUSTFLAGS= \
	$(call SVSM_CARGO,build) --profile firmware -p

APT_PACKAGES += binutils
BUILD_TARGETS += $(LIB)/svsm.igvm
LINT_TARGETS += lint-svsm
UNIT_TARGETS += unit-svsm reproducible-svsm instructions-svsm

.PHONY: lint-svsm unit-svsm reproducible-svsm instructions-svsm

$(SVSM_TARGET)/firmware/svsm $(SVSM_TARGET)/firmware/stub: FORCE
	$(SVSM_IMAGE) nestedsgx-$(@F)

$(LIB)/svsm.bin $(LIB)/stub.bin: $(LIB)/%.bin: $(SVSM_TARGET)/firmware/%
	@mkdir -p $(@D)
	objcopy -O binary --set-section-flags .data=alloc,load,contents $< $@
	@chmod -x $@

$(SVSM_TARGET)/debug/nestedsgx-igvm: FORCE
	$(call SVSM_CARGO,build) -p nestedsgx-igvm

$(LIB)/svsm.igvm: $(SVSM_TARGET)/debug/nestedsgx-igvm $(LIB)/svsm.bin $(LIB)/stub.bin
	$^ $@

lint-svsm:
	$(CARGO) fmt --check --manifest-path svsm/Cargo.toml $(SVSM_PACKAGES:%=-p %)
	for package in $(SVSM_PACKAGES); do \
		$(call SVSM_CARGO,clippy) -p $$package --no-deps -- -D warnings || exit; done
	$(call SVSM_CARGO,clippy) -p nestedsgx-svsm-core -p nestedsgx-stub -p nestedsgx-ovmf --tests \
		--no-deps -- -D warnings

unit-svsm:
	$(call SVSM_CARGO,test) --no-fail-fast -p nestedsgx-svsm-core -p nestedsgx-stub -p nestedsgx-ovmf --lib

reproducible-svsm: $(LIB)/svsm.bin $(LIB)/stub.bin
	svsm/reproduce.sh $(LIB)

instructions-svsm: $(LIB)/svsm.bin
	svsm/instructions.sh $<
