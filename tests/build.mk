# The programs, enclaves and kernel modules that tests/system runs.

TESTS := $(BUILD)/tests
IMAGES := $(TESTS)/enclaves

RIG_PROGRAMS := $(addprefix $(TESTS)/,rig-guest simulated-qemu system-tests posix-guest)
$(RIG_PROGRAMS): PACKAGE := nestedsgx-rig
$(TESTS)/system-tests $(TESTS)/posix-guest: PACKAGE := nestedsgx-system-tests
$(RIG_PROGRAMS): FORCE
	$(CARGO) build --locked -p $(PACKAGE) && install -C -D $(TARGET)/debug/$(@F) $@

# With the product's packages, so that it shares their build of each dependency.
$(TESTS)/count-briefly: release-packages
	$(CARGO) build --locked --release $(addprefix -p ,$(sort $(RELEASE_PACKAGES) nestedsgx-bench))
	install -C -D $(RELEASE)/$(@F) $@

# A file that has a CASE is a program. The firmware's is built beside the others, which find the enclaves.
CASE_APPS := $(patsubst %.c,$(BUILD)/%.app,$(shell grep -l 'CASE\b' tests/sgx/*.c tests/hostile/*.c tests/keys/*.c)) \
	$(TESTS)/sgx/firmware.app
TEST_APPS := $(CASE_APPS) $(addprefix $(TESTS)/,sgx/kernel_access.app keys/current_key.app fixtures/witness.app)
$(TEST_APPS): KIT_CFLAGS += -Iguest-driver/include -Isdk-patches/pkey
$(TEST_APPS): $(wildcard tests/*/*.h examples/secret/*.h sdk-patches/pkey/*.h guest-driver/*.h guest-driver/include/*.h)
$(CASE_APPS): tests/cases/case.c tests/sgx/subject.c tests/sgx/accounts.c
$(CASE_APPS): LDLIBS += -lcrypto
$(filter $(TESTS)/hostile/%,$(CASE_APPS)): tests/hostile/powers.c
$(filter $(TESTS)/keys/%,$(CASE_APPS)): tests/keys/verify.c
$(TESTS)/hostile/guest.app: tests/hostile/stage.c
$(TESTS)/sgx/firmware.app: tests/firmware/guest.c $(KIT_HOST)
	$(COMPILE) -pthread $(filter %.c,$^)

# Three enclaves, each signed in several shapes. The newer holder is also another build.
PROBES := $(patsubst %,$(IMAGES)/%.enclave,probe small measured sparse kss large crowd peer heap-100M heap-1G)
BARES := $(IMAGES)/bare.enclave $(IMAGES)/notify.enclave
HOLDERS := $(patsubst %,$(TESTS)/keys/%.enclave,older newer debug other-product other-signer)
$(IMAGES)/probe.enclave: SIGN_FLAGS := --any-attributes --threads 2 --stack 16K --heap 64K --range 4M
$(IMAGES)/small.enclave: SIGN_FLAGS := --stack 8K
$(IMAGES)/measured.enclave: SIGN_FLAGS := --heap 8M --measure-heap
$(IMAGES)/sparse.enclave: SIGN_FLAGS := --range 64G
$(IMAGES)/kss.enclave: SIGN_FLAGS := --product 7 --svn 3 --family 11 --extended-product 12
$(IMAGES)/large.enclave: SIGN_FLAGS := --heap 32M
$(IMAGES)/crowd.enclave: SIGN_FLAGS := --heap 16M --threads 8
$(IMAGES)/peer.enclave: SIGN_FLAGS := --heap 4K
$(IMAGES)/heap-%.enclave: SIGN_FLAGS = --heap $(patsubst heap-%.enclave,%,$(@F))
$(IMAGES)/bare.enclave $(IMAGES)/low.enclave: SIGN_FLAGS := --any-attributes --stack 0
$(IMAGES)/notify.enclave: SIGN_FLAGS := --any-attributes --stack 0 --aex-notify
$(IMAGES)/accomplice.enclave: SIGN_FLAGS := --any-attributes --stack 0 --range 256K
$(TESTS)/keys/older.enclave: SIGN_FLAGS := --product 1 --svn 0
$(TESTS)/keys/newer.enclave: SIGN_FLAGS := --product 1 --svn 2 --heap 4K
$(TESTS)/keys/debug.enclave: SIGN_FLAGS := --product 1 --svn 1 --debug
$(TESTS)/keys/other-product.enclave: SIGN_FLAGS := --product 2 --svn 1
$(TESTS)/keys/other-signer.enclave: SIGN_FLAGS := --product 1 --svn 1
$(TESTS)/keys/other-signer.enclave: private KIT_KEY := $(TESTS)/other-key.pem
$(PROBES): $(IMAGES)/probe.elf
$(BARES): $(IMAGES)/bare.elf
$(HOLDERS): $(PROVISION)/holder.elf $(TESTS)/other-key.pem
$(PROBES) $(BARES) $(HOLDERS): $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(IMAGES)/probe.elf: tests/enclaves/probe.h
$(IMAGES)/probe.elf: KIT_CFLAGS += -mgeneral-regs-only
$(IMAGES)/bare.elf $(IMAGES)/low.elf: KIT_CFLAGS += -DPADDING=$(if $(filter low.elf,$(@F)),65536,0)
$(IMAGES)/bare.elf $(IMAGES)/low.elf: tests/enclaves/bare.S tests/enclaves/bare.h
$(IMAGES)/accomplice.elf: tests/hostile/accomplice.S
$(IMAGES)/bare.elf $(IMAGES)/low.elf $(IMAGES)/accomplice.elf: $(KIT)/enclave.lds
	$(LINK_ENCLAVE)

$(TESTS)/firmware/ovmf.fd: tests/firmware/ovmf.S
	mkdir -p $(@D) && $(CC) -c -o $@.o $< && objcopy -O binary -j .text $@.o $@

TEST_MODULES := $(TESTS)/sgx/core_calls/core_calls.ko $(TESTS)/hostile/raw_calls/raw_calls.ko
$(filter %/core_calls.ko,$(TEST_MODULES)): tests/firmware/core_calls.c tests/firmware/addresses.h
$(filter %/raw_calls.ko,$(TEST_MODULES)): tests/hostile/raw_calls.c
$(TEST_MODULES): tests/hostile/try_call.h tests/hostile/raw_calls.h

# The kernel's own selftests, unchanged.
$(TESTS)/selftests/test_sgx: | $(KERNEL_SOURCE)/Makefile
	mkdir -p $(@D) && env -u MAKEFLAGS make -s -C '$(KERNEL_SOURCE)/tools/testing/selftests/sgx' OUTPUT='$(abspath $(@D))'

TEST_PROGRAMS += $(TEST_APPS) $(PROBES) $(BARES) $(HOLDERS) $(TEST_MODULES) $(PEEK) $(PKEY_EXAMPLE) $(PROVISION_FILES) \
	$(IMAGES)/low.enclave $(IMAGES)/accomplice.enclave $(BUILD)/cli/tests/hold.app $(RIG_PROGRAMS) \
	$(addprefix $(TESTS)/,count-briefly firmware/ovmf.fd selftests/test_sgx)

# The kernel modules of the demo and the tests, built in a folder apart from the VMs' own.
sparse:
	$(MAKE) -B -o '$(KERNEL_DIR)/release' BUILD=$(BUILD)/lint SPARSE='C=2 CF=-Wsparse-error' \
		$(patsubst $(BUILD)/%,$(BUILD)/lint/%,$(PEEK) $(TEST_MODULES))

include tests/services/services.mk
