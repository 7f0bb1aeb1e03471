# Split migration: its tests.

TEST_APT_PACKAGES += redis-server
BUILD_TARGETS += $(LIB)/include/enclave_protection.h

$(LIB)/include/enclave_protection.h: sdk-patches/protection/enclave_protection.h
	install -D -m 644 $< $@

SPLIT := $(BUILD)/examples/split
VM_TARGETS += migrate-split
.PHONY: migrate-split

$(SPLIT)/small.enclave: SIGN_FLAGS := --threads 2 --heap 256K
$(SPLIT)/medium.enclave: SIGN_FLAGS := --threads 2 --heap 20M
$(addprefix $(SPLIT)/,small.enclave medium.enclave): \
		$(SPLIT)/book.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

migrate-split: $(SPLIT)/reader.app $(SPLIT)/medium.enclave $(SPLIT)/small.enclave
	migrate/split/tests.sh $(SPLIT)
