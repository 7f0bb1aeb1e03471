TESTS := $(BUILD)/tests

# $(RUN_CASES) PROGRAM... [-- options for `nestedsgx run`]: see docs/testing.md.
RUN_CASES := $(TESTS)/run-cases

RELEASE_PACKAGES += nestedsgx-test-harness
$(RUN_CASES): release-packages
	install -C -D $(RELEASE)/run-cases $@

TEST_PROGRAMS += $(addprefix $(TESTS)/,rig-guest simulated-qemu system-tests)
$(TESTS)/rig-guest $(TESTS)/simulated-qemu: FORCE
	$(CARGO) build --locked -p nestedsgx-rig
	install -C -D $(TARGET)/debug/$(@F) $@

$(TESTS)/system-tests: FORCE
	$(CARGO) build --locked -p nestedsgx-system-tests
	install -C -D $(TARGET)/debug/system-tests $@

# The kernel's own selftests, unchanged. They look for test_encl.elf in the working directory.
SELFTESTS := $(CACHE)/sgx-selftests

$(SELFTESTS)/test_sgx: | $(KERNEL_SOURCE)/Makefile
	mkdir -p '$(@D)'
	env -u MAKEFLAGS make -s -C '$(KERNEL_SOURCE)/tools/testing/selftests/sgx' OUTPUT='$(@D)'

# Not part of `make test`: it takes minutes to build. The test runs it if it is there.
SGX_DETECT ?= $(CACHE)/sgxs-tools/bin/sgx-detect

sgx-detect: setup
	@vm/setup.sh packages g++ protobuf-compiler
	$(CARGO) install --debug sgxs-tools --version 0.10.0 --bin sgx-detect --root '$(CACHE)/sgxs-tools'

# The test enclaves: two programs, signed in several shapes.
IMAGES := $(TESTS)/enclaves
PROBE_IMAGES := $(patsubst %,$(IMAGES)/%.enclave,probe small measured sparse kss large crowd \
	heap-100M heap-1G)
BARE_IMAGES := $(patsubst %,$(IMAGES)/%.enclave,bare notify)

$(IMAGES)/probe.enclave: SIGN_FLAGS := --any-attributes --threads 2 --stack 16K --heap 64K --range 4M
$(IMAGES)/small.enclave: SIGN_FLAGS := --stack 8K
$(IMAGES)/measured.enclave: SIGN_FLAGS := --heap 8M --measure-heap
$(IMAGES)/sparse.enclave: SIGN_FLAGS := --range 64G
$(IMAGES)/kss.enclave: SIGN_FLAGS := --product 7 --svn 3 --family 11 --extended-product 12
$(IMAGES)/large.enclave: SIGN_FLAGS := --heap 32M
$(IMAGES)/crowd.enclave: SIGN_FLAGS := --heap 16M --threads 8
$(IMAGES)/heap-100M.enclave: SIGN_FLAGS := --heap 100M
$(IMAGES)/heap-1G.enclave: SIGN_FLAGS := --heap 1G
$(IMAGES)/bare.enclave $(IMAGES)/low.enclave: SIGN_FLAGS := --any-attributes --stack 0
$(IMAGES)/notify.enclave: SIGN_FLAGS := --any-attributes --stack 0 --aex-notify

$(PROBE_IMAGES): $(IMAGES)/probe.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(BARE_IMAGES): $(IMAGES)/bare.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(IMAGES)/probe.elf: tests/enclaves/probe.h
$(IMAGES)/probe.elf: KIT_CFLAGS += -mgeneral-regs-only
$(IMAGES)/bare.elf: KIT_CFLAGS += -DPADDING=0
$(IMAGES)/low.elf: KIT_CFLAGS += -DPADDING=65536

$(IMAGES)/bare.elf $(IMAGES)/low.elf: tests/enclaves/bare.S tests/enclaves/bare.h $(KIT)/enclave.lds
	@mkdir -p $(@D)
	$(LINK_ENCLAVE)

# The programs, by the guest that they need.
apps = $(patsubst %,$(TESTS)/sgx/%.app,$1)
BASIC_APPS := $(call apps,entry loading registers isolation exceptions coherence growth debugging \
	identity pkeys errors lifetime)
PRESSURE_APPS := $(call apps,threads paging)
PRESSURE_APPS += $(call apps,outside reclaim trap)
SCALE_APPS := $(call apps,scale)
CASE_APPS := $(BASIC_APPS) $(PRESSURE_APPS) $(SCALE_APPS)

$(CASE_APPS): KIT_CFLAGS += -Iguest-driver/include -Isdk-patches/pkey
$(CASE_APPS): tests/cases/case.c tests/sgx/subject.c tests/sgx/accounts.c \
	$(wildcard tests/cases/*.h tests/sgx/*.h tests/enclaves/*.h) \
	guest-driver/include/nestedsgx.h sdk-patches/pkey/enclave_pkey.h
$(call apps,kernel_access): examples/secret/kernel.h
$(call apps,isolation kernel_access): tests/firmware/addresses.h

SGX_TARGETS := sgx-basic sgx-pressure sgx-scale sgx-third-party sgx-machine
VM_TARGETS += $(SGX_TARGETS)
.PHONY: $(SGX_TARGETS) sgx-detect

$(SGX_TARGETS): $(RUN_CASES)
sgx-basic sgx-pressure sgx-scale: $(PROBE_IMAGES) $(BARE_IMAGES) $(IMAGES)/low.enclave

sgx-basic: $(BASIC_APPS) $(PKEY_EXAMPLE)
	$(RUN_CASES) $(BASIC_APPS) -- --epc 32M $(RUN_FLAGS)

sgx-pressure: $(PRESSURE_APPS)
	$(RUN_CASES) $(PRESSURE_APPS) -- --cpus 4 --epc 8M $(RUN_FLAGS)

sgx-scale: $(SCALE_APPS)
	$(RUN_CASES) $(SCALE_APPS) -- --memory 1800M --epc 1100M $(RUN_FLAGS)

sgx-third-party: $(SELFTESTS)/test_sgx
	SELFTESTS='$(SELFTESTS)' SGX_DETECT='$(SGX_DETECT)' \
		$(RUN_CASES) tests/third-party.sh -- --epc 8M $(RUN_FLAGS)

sgx-machine: $(call apps,kernel_access) $(PEEK)
	TESTS=$(TESTS) PEEK=$(PEEK) $(RUN_CASES) --on-host tests/machine.sh

# Builds every test program without running one.
.PHONY: sgx-programs
sgx-programs: $(RUN_CASES) $(CASE_APPS) $(call apps,kernel_access) $(PROBE_IMAGES) $(BARE_IMAGES) \
	$(IMAGES)/low.enclave $(PKEY_EXAMPLE) $(SECRET)/vault.enclave $(SECRET)/demo.app $(PEEK)

# The driver's migration ioctls, under a policy that lets a machine be its own peer.
MOVING := $(call apps,moving)
VM_TARGETS += sgx-moving
.PHONY: sgx-moving

$(MOVING): KIT_CFLAGS += -Iguest-driver/include
$(MOVING): tests/cases/case.c tests/sgx/subject.c tests/sgx/accounts.c \
	$(wildcard tests/cases/*.h tests/sgx/*.h tests/enclaves/*.h guest-driver/include/*.h)

$(TESTS)/loopback.policy: $(LIB)/svsm.igvm
	@mkdir -p $(@D)
	rm -f $@.key && $(NESTEDSGX) policy keygen $@.key
	printf '%s\n' 'number = 1' 'allow = ["export", "import", "skip-zero-pages"]' \
		"measurements = [\"$$($(NESTEDSGX) measure $< | grep -oE '[0-9a-f]{96}')\"]" \
		'[[platform]]' 'product = "Simulated"' > $@.toml
	$(NESTEDSGX) policy sign $@.toml --key $@.key --output $@

sgx-moving: $(RUN_CASES) $(MOVING) $(PROBE_IMAGES) $(TESTS)/loopback.policy
	$(RUN_CASES) $(MOVING) -- --epc 8M --policy $(TESTS)/loopback.policy $(RUN_FLAGS)

include tests/keys/keys.mk
include tests/fixtures/fixtures.mk
include tests/firmware/firmware.mk

# The kernel modules of the demo and the tests, built in a folder apart from the VMs' own.
sparse:
	$(MAKE) -B -o '$(KERNEL_DIR)/release' BUILD=$(BUILD)/lint SPARSE='C=2 CF=-Wsparse-error' \
		$(patsubst $(BUILD)/%,$(BUILD)/lint/%,$(PEEK) $(CORE_CALLS) $(RAW_CALLS))
