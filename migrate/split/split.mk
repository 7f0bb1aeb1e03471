# Split migration: its demo, its tests and its benchmark.

TEST_APT_PACKAGES += redis-server
BUILD_TARGETS += $(LIB)/include/enclave_protection.h

$(LIB)/include/enclave_protection.h: sdk-patches/protection/enclave_protection.h
	install -D -m 644 $< $@

SPLIT := $(BUILD)/examples/split
# The benchmark's size, a multiple of 16, and how often it takes each way.
SPLIT_MIB ?= 32
SPLIT_RUNS ?= 3
VM_TARGETS += migrate-split
.PHONY: demo-split migrate-split bench-split split-setup

$(SPLIT)/reader.app $(SPLIT)/book.elf: examples/split/book.h
$(SPLIT)/book.elf: sdk-patches/protection/enclave_protection.h
$(SPLIT)/book.elf: KIT_CFLAGS += -Isdk-patches/protection

$(SPLIT)/small.enclave: SIGN_FLAGS := --threads 2 --heap 256K
$(SPLIT)/medium.enclave: SIGN_FLAGS := --threads 2 --heap 20M
$(SPLIT)/$(SPLIT_MIB)M.enclave: SIGN_FLAGS := --threads 2 --heap $(SPLIT_MIB)M
$(SPLIT)/large.enclave: SIGN_FLAGS := --threads 2 --heap 512M
$(addprefix $(SPLIT)/,small.enclave medium.enclave $(SPLIT_MIB)M.enclave large.enclave): \
		$(SPLIT)/book.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(SPLIT)/reencrypt: bench/split/reencrypt.c
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -pthread -o $@ $< -lssl -lcrypto

# After `all`, so that two runs of apt do not meet.
split-setup: all
	@vm/setup.sh packages redis-server

demo-split: split-setup $(SPLIT)/reader.app $(SPLIT)/large.enclave
	@migrate/split/demo.sh $(SPLIT)

migrate-split: $(SPLIT)/reader.app $(SPLIT)/medium.enclave $(SPLIT)/small.enclave $(SPLIT)/reencrypt
	migrate/split/tests.sh $(SPLIT)

bench-split: split-setup $(SPLIT)/reader.app $(SPLIT)/$(SPLIT_MIB)M.enclave $(SPLIT)/reencrypt
	@bench/split/bench.sh $(SPLIT) $(SPLIT_MIB) $(SPLIT_RUNS)
