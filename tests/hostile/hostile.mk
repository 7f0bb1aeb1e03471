# A hostile host and a hostile guest. In `make test`, the guest of `firmware-vcpus` runs these programs.

HOSTILE_APPS := $(TESTS)/hostile/host.app $(TESTS)/hostile/guest.app
HOSTILE_FATAL := $(TESTS)/hostile/fatal.app
RAW_CALLS := $(TESTS)/hostile/raw_calls/raw_calls.ko
HOSTILE_FILES := $(HOSTILE_APPS) $(RAW_CALLS) $(IMAGES)/probe.enclave $(IMAGES)/accomplice.enclave

$(HOSTILE_APPS) $(HOSTILE_FATAL): KIT_CFLAGS += -Iguest-driver/include
$(HOSTILE_APPS) $(HOSTILE_FATAL): tests/cases/case.c tests/sgx/subject.c tests/sgx/accounts.c \
	tests/hostile/powers.c examples/secret/kernel.h guest-driver/protocol.h \
	$(wildcard tests/cases/*.h tests/sgx/*.h tests/enclaves/*.h tests/hostile/*.h tests/firmware/*.h)
$(TESTS)/hostile/host.app: LDLIBS += -lcrypto
$(TESTS)/hostile/guest.app: tests/hostile/stage.c

$(RAW_CALLS): tests/hostile/raw_calls.c $(TRY_CALL) $(KERNEL_DIR)/release
	+$(BUILD_TEST_MODULE)

$(IMAGES)/accomplice.elf: tests/hostile/accomplice.S $(KIT)/enclave.lds
	@mkdir -p $(@D)
	$(LINK_ENCLAVE)

$(IMAGES)/accomplice.enclave: SIGN_FLAGS := --any-attributes --stack 0 --range 256K

.PHONY: hostile hostile-stops hostile-turns hostile-parallel
hostile: hostile-stops hostile-turns hostile-parallel

hostile-stops: $(RUN_CASES) $(HOSTILE_FILES) $(HOSTILE_FATAL) $(KEYS)/current_key.app
	TESTS=$(TESTS) $(RUN_CASES) --on-host tests/hostile/stops.sh

hostile-turns hostile-parallel: export CALLS ?= 8000
hostile-turns hostile-parallel: $(RUN_CASES) $(HOSTILE_FILES)

# The random calls, under a host that misbehaves all along.
hostile-turns:
	$(RUN_CASES) $(TESTS)/hostile/guest.app -- --cpus 4 --memory 512M --sim host-pages=mixed \
		--sim hostile=take-orders,resume-vmpl0,resume-guest,forge-interrupts --watchdog 300 $(RUN_FLAGS)

hostile-parallel:
	$(RUN_CASES) $(HOSTILE_APPS) -- --cpus 3 --parallel --memory 512M --sim hostile=take-orders $(RUN_FLAGS)
