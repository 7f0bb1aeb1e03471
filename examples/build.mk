# Rules for any program that is built with the kit. For a source file DIR/NAME.c:
#
#   $(BUILD)/DIR/NAME.enclave   a signed enclave. Set SIGN_FLAGS on that target.
#   $(BUILD)/DIR/NAME.app       a program that can load it
#
# Add further sources as prerequisites of NAME.elf or NAME.app, and options to KIT_CFLAGS.

APT_PACKAGES += libssl-dev openssl pkg-config

KIT := examples/kit
KIT_CFLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -I$(KIT)
KIT_ENCLAVE := $(addprefix $(KIT)/,entry.S runtime.c enclave.lds enclave.h convention.h sgx.h)
KIT_HOST := $(addprefix $(KIT)/,load.c call.c host.h convention.h sgx.h)
KIT_SIGNER := $(BUILD)/examples/sign
KIT_KEY := $(BUILD)/examples/signing-key.pem

LINK_ENCLAVE = $(CC) $(KIT_CFLAGS) -ffreestanding -fno-stack-protector -fPIE -fvisibility=hidden \
	-fno-delete-null-pointer-checks -static-pie -nostdlib \
	-Wl,--build-id=none,-z,noexecstack,-T,$(KIT)/enclave.lds -o $@ $(filter %.c %.S,$^)
SIGN_ENCLAVE = $(KIT_SIGNER) --key $(KIT_KEY) $(SIGN_FLAGS) -o $@ $(filter %.elf,$^)

RELEASE_PACKAGES += nestedsgx-example-sign
$(KIT_SIGNER): release-packages
	install -C -D $(RELEASE)/nestedsgx-example-sign $@

$(KIT_KEY):
	@mkdir -p $(@D)
	openssl genrsa -3 -out $@ 3072

.PRECIOUS: $(BUILD)/%.elf
$(BUILD)/%.elf: %.c $(KIT_ENCLAVE)
	@mkdir -p $(@D)
	$(LINK_ENCLAVE)

$(BUILD)/%.enclave: $(BUILD)/%.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(BUILD)/%.app: %.c $(KIT_HOST)
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -pthread -o $@ $(filter %.c %.S %.o,$^) $(LDLIBS)

SECRET := $(BUILD)/examples/secret
PEEK := $(SECRET)/peek/peek.ko
PKEY_EXAMPLE := $(addprefix $(BUILD)/examples/pkey/,host.app compartments.enclave)

DEMO_TARGETS += demo-secret
.PHONY: demo-secret demo-pkey

$(SECRET)/vault.elf $(SECRET)/demo.app: examples/secret/vault.h
$(SECRET)/demo.app: examples/secret/kernel.h

# Kbuild writes beside its sources, so it gets a copy.
$(PEEK): examples/secret/peek/peek.c examples/secret/peek/Kbuild $(KERNEL_DIR)/release
	@mkdir -p $(@D)
	cp examples/secret/peek/peek.c examples/secret/peek/Kbuild $(@D)
	$(MAKE) -s -C '$(KERNEL_HEADERS)' M='$(abspath $(@D))' CONFIG_DEBUG_INFO_BTF_MODULES= $(SPARSE) modules
	@touch $@

SECRET_DEMO := $(SECRET)/vault.enclave $(SECRET)/demo.app $(PEEK)
SHOW_SECRET := examples/secret/demo.sh $(BIN)/nestedsgx $(SECRET)

demo-secret: $(SECRET_DEMO)
	@$(SHOW_SECRET)

$(BUILD)/examples/pkey/compartments.elf: KIT_CFLAGS += -Isdk-patches/pkey
$(BUILD)/examples/pkey/compartments.elf: sdk-patches/pkey/enclave_pkey.h examples/pkey/compartments.h
$(BUILD)/examples/pkey/host.app: examples/pkey/compartments.h

demo-pkey: all $(PKEY_EXAMPLE)
	@$(BIN)/nestedsgx run --new-chip --timeout 300 -- $(PKEY_EXAMPLE)

include examples/provision/provision.mk
