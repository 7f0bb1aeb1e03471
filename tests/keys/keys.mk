# Keys and evidence, end to end.

KEYS := $(TESTS)/keys
KEY_APPS := $(KEYS)/enclaves.app $(KEYS)/kernel.app
HOLDERS := $(patsubst %,$(KEYS)/%.enclave,older newer debug other-product stranger)

VM_TARGETS += keys-guest keys-sealing
.PHONY: keys-guest keys-sealing

$(KEY_APPS): KIT_CFLAGS += -Iguest-driver/include
$(KEY_APPS): LDLIBS += -lcrypto
$(KEY_APPS): tests/cases/case.c tests/sgx/subject.c tests/keys/verify.c \
	$(wildcard tests/cases/*.h tests/sgx/*.h tests/keys/*.h guest-driver/include/*.h)

$(IMAGES)/peer.enclave: SIGN_FLAGS := --heap 4K
$(IMAGES)/peer.enclave: $(IMAGES)/probe.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

# The example's enclave under other identities. The newer one is also another build.
$(KEYS)/older.enclave: SIGN_FLAGS := --product 1 --svn 0
$(KEYS)/newer.enclave: SIGN_FLAGS := --product 1 --svn 2 --heap 4K
$(KEYS)/debug.enclave: SIGN_FLAGS := --product 1 --svn 1 --debug
$(KEYS)/other-product.enclave: SIGN_FLAGS := --product 2 --svn 1
$(KEYS)/stranger.enclave: SIGN_FLAGS := --product 1 --svn 1
$(KEYS)/stranger.enclave: private KIT_KEY := $(KEYS)/stranger.pem
$(HOLDERS): $(PROVISION)/holder.elf $(KIT_SIGNER) $(KIT_KEY) $(KEYS)/stranger.pem
	$(SIGN_ENCLAVE)

$(KEYS)/stranger.pem:
	@mkdir -p $(@D)
	openssl genrsa -3 -out $@ 3072

# policy-N is number N of the owner, and policy-other is number 9 of another.
$(KEYS)/policy-other: $(BIN)/nestedsgx
	@mkdir -p $(@D)
	TESTS=$(TESTS) tests/keys/sealing.sh --make-policies

keys-guest: $(RUN_CASES) $(KEY_APPS) $(IMAGES)/probe.enclave $(IMAGES)/peer.enclave $(KEYS)/policy-other
	$(RUN_CASES) $(KEY_APPS) -- --cpus 2 --policy $(KEYS)/policy-2 $(RUN_FLAGS)

keys-sealing: $(RUN_CASES) $(PROVISION_FILES) $(HOLDERS) $(KEYS)/current_key.app \
		$(IMAGES)/peer.enclave $(KEYS)/policy-other
	TESTS=$(TESTS) $(RUN_CASES) --on-host tests/keys/sealing.sh
