# Rules for any program that is built with the kit. For a source file DIR/NAME.c:
#
#   $(BUILD)/DIR/NAME.enclave   a signed enclave. Set SIGN_FLAGS on that target.
#   $(BUILD)/DIR/NAME.app       a program that can load it
#   $(BUILD)/DIR/NAME           a program that loads none
#
# Add further sources as prerequisites of NAME.elf or the program, options to KIT_CFLAGS, and
# libraries to ENCLAVE_LIBS or LDLIBS.

KIT := examples/kit
KIT_CFLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -I$(KIT)
KIT_ENCLAVE := $(addprefix $(KIT)/,entry.S runtime.c enclave.lds enclave.h convention.h sgx.h)
KIT_HOST := $(addprefix $(KIT)/,load.c call.c host.h convention.h sgx.h)
KIT_SIGNER := $(BUILD)/examples/sign
KIT_KEY := $(BUILD)/examples/signing-key.pem

LINK_ENCLAVE = $(COMPILE) -ffreestanding -fno-stack-protector -fPIE -fvisibility=hidden \
	-fno-delete-null-pointer-checks -static-pie -nostdlib \
	-Wl,--build-id=none,-z,noexecstack,-T,$(KIT)/enclave.lds $(filter %.c %.S,$^) $(ENCLAVE_LIBS)
SIGN_ENCLAVE = mkdir -p $(@D) && $(KIT_SIGNER) --key $(KIT_KEY) $(SIGN_FLAGS) -o $@ $(filter %.elf,$^)

RELEASE_PACKAGES += nestedsgx-example-sign
$(KIT_SIGNER): $(RELEASE)/nestedsgx-example-sign
	$(COPY)

$(BUILD)/%-key.pem:
	mkdir -p $(@D) && openssl genrsa -3 -out $@ 3072

.PRECIOUS: $(BUILD)/%.elf $(BUILD)/%-key.pem
$(BUILD)/%.elf: %.c $(KIT_ENCLAVE)
	$(LINK_ENCLAVE)

$(BUILD)/%.enclave: $(BUILD)/%.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(BUILD)/%.app: %.c $(KIT_HOST)
	$(COMPILE) -pthread $(filter %.c %.S %.o,$^) $(LDLIBS)

$(BUILD)/%: %.c
	$(COMPILE) -pthread $(filter %.c,$^) $(LDLIBS)

# The goal example-NAME builds what `make demo-NAME` runs.
EXAMPLES := $(BUILD)/examples
EXAMPLE_PROGRAMS += $(addprefix example-,secret pkey provision migrate split hsm)
TEST_PROGRAMS += example-secret
SLOW_TEST_PROGRAMS += $(EXAMPLES)/split/64M.enclave
$(call ship,$(LIB)/example,$(EXAMPLES)/secret/demo.app $(EXAMPLES)/secret/vault.enclave)
PEEK := $(EXAMPLES)/secret/peek/peek.ko
PKEY_EXAMPLE := $(addprefix $(EXAMPLES)/pkey/,host.app compartments.enclave)
PROVISION := $(EXAMPLES)/provision
PROVISION_FILES := $(addprefix $(PROVISION)/,holder.enclave program.app server)
example-secret: $(addprefix $(EXAMPLES)/secret/,vault.enclave demo.app) $(PEEK)
example-pkey: $(PKEY_EXAMPLE)
example-provision: products $(PROVISION_FILES)
example-migrate: $(addprefix $(EXAMPLES)/migrate/,server.app client store.enclave)
example-split: $(addprefix $(EXAMPLES)/split/,reader.app 512M.enclave)
example-hsm: $(addprefix $(EXAMPLES)/hsm/,teller.app counter.enclave)
example-migrate example-split example-hsm: $(BUILD)/tests/rig-guest

$(addprefix $(EXAMPLES)/secret/,vault.elf demo.app): $(wildcard examples/secret/*.h)
$(addprefix $(EXAMPLES)/pkey/,compartments.elf host.app): examples/pkey/compartments.h sdk-patches/pkey/enclave_pkey.h
$(addprefix $(EXAMPLES)/migrate/,store.elf server.app): examples/migrate/store.h
$(addprefix $(EXAMPLES)/split/,book.elf reader.app): examples/split/book.h sdk-patches/protection/enclave_protection.h
$(addprefix $(EXAMPLES)/,provision/holder.elf provision/program.app provision/server hsm/counter.elf hsm/teller.app): \
	$(wildcard examples/provision/*.h examples/hsm/*.h guest-driver/include/*.h)
$(EXAMPLES)/%: private KIT_CFLAGS += $(addprefix -I,examples/provision guest-driver/include attest/c \
	sdk-patches/pkey sdk-patches/protection)
$(PROVISION)/holder.elf $(EXAMPLES)/hsm/counter.elf: $(addprefix examples/provision/,channel.c hardening.c)
$(PROVISION)/holder.elf $(EXAMPLES)/hsm/counter.elf: ENCLAVE_LIBS := -l:libbearssl.a
$(PROVISION)/server: examples/provision/channel.c $(LIB)/libnestedsgx_verify.so
$(PROVISION)/server: private LDLIBS := -lbearssl $(LINK_VERIFIER)
$(PROVISION)/holder.enclave: SIGN_FLAGS := --product 1 --svn 1
$(EXAMPLES)/migrate/store.enclave: SIGN_FLAGS := --threads 4 --heap 8M

$(EXAMPLES)/split/%M.enclave: $(EXAMPLES)/split/book.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE) --threads 2 --heap $*M

# A kernel module of one source file, in a folder of its own. Kbuild writes beside its sources, so it gets copies.
$(PEEK): examples/secret/peek/peek.c
$(BUILD)/%.ko: $(KERNEL_DIR)/release
	mkdir -p $(@D) && cp $(filter %.c %.h,$^) $(@D)
	printf 'obj-m := $(@F:.ko=.o)\nccflags-y := -Werror\n' >$(@D)/Kbuild
	$(MAKE) -s -C '$(KERNEL_HEADERS)' M='$(abspath $(@D))' CONFIG_DEBUG_INFO_BTF_MODULES= $(SPARSE) modules
	@touch $@
