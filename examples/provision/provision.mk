# The example of docs/tutorial.md.

TEST_APT_PACKAGES += libbearssl-dev

PROVISION := $(BUILD)/examples/provision
PROVISION_FILES := $(addprefix $(PROVISION)/,holder.enclave program.app server)
PROVISION_HEADERS := $(wildcard examples/provision/*.h)

.PHONY: example-provision
example-provision: all
	@vm/setup.sh packages libbearssl-dev
	@$(MAKE) $(PROVISION_FILES)

$(PROVISION)/holder.elf: $(addprefix examples/provision/,holder.c channel.c hardening.c) \
		$(PROVISION_HEADERS) $(KIT_ENCLAVE)
	@mkdir -p $(@D)
	$(LINK_ENCLAVE) -l:libbearssl.a

$(PROVISION)/holder.enclave: SIGN_FLAGS := --product 1 --svn 1

$(PROVISION)/program.app: KIT_CFLAGS += -Iguest-driver/include
$(PROVISION)/program.app: $(PROVISION_HEADERS) $(wildcard guest-driver/include/*.h)

$(PROVISION)/server: examples/provision/server.c examples/provision/channel.c $(PROVISION_HEADERS) \
		$(LIB)/libnestedsgx_verify.so
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -Iattest/c -o $@ $(filter %.c,$^) -lbearssl \
		-L$(LIB) -lnestedsgx_verify -Wl,-rpath,'$(abspath $(LIB))'
