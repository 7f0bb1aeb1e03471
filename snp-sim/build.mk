SIM_CARGO = --locked --manifest-path snp-sim/Cargo.toml --target-dir snp-sim/target

BUILD_TARGETS += $(LIB)/snp-sim
VM_TARGETS += vm-sim

.PHONY: vm-sim

$(LIB)/snp-sim: FORCE
	$(CARGO) build $(SIM_CARGO) --release -p nestedsgx-snp-sim
	mkdir -p $(@D)
	objcopy -O binary snp-sim/target/release/snp-sim $@

SIM_GUEST := $(BUILD)/snp-sim/conformance

$(SIM_GUEST): $(wildcard snp-sim/conformance/*)
	mkdir -p $(@D)
	$(CC) -Wall -Wextra -Werror -O1 -ffreestanding -fno-pic -fno-stack-protector \
		-fcf-protection=none -mgeneral-regs-only -mno-red-zone --param=min-pagesize=0 \
		-nostdlib -static -Wl,--build-id=none,--oformat=binary -T $(filter %.ld,$^) \
		$(filter %.S %.c,$^) -o $@

vm-sim: $(LIB)/snp-sim $(SIM_GUEST)
	SNP_SIM='$(CURDIR)/$(LIB)/snp-sim' SNP_SIM_GUEST='$(CURDIR)/$(SIM_GUEST)' \
		$(CARGO) test $(SIM_CARGO) -p nestedsgx-snp-model -- in_vm --test-threads=1
