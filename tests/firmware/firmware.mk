# The firmware on hosts that differ from the simulator's default one.

FIRMWARE_APP := $(TESTS)/sgx/firmware.app
CORE_CALLS := $(TESTS)/sgx/core_calls/core_calls.ko
TRY_CALL := tests/hostile/try_call.h tests/hostile/raw_calls.h

# It is built beside the other programs, where the test enclaves are found.
$(FIRMWARE_APP): tests/firmware/guest.c $(KIT_HOST) examples/secret/kernel.h tests/cases/case.c \
	tests/sgx/subject.c tests/sgx/accounts.c $(wildcard tests/cases/*.h tests/sgx/*.h tests/enclaves/*.h)
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -Iguest-driver/include -pthread -o $@ $(filter %.c,$^) $(LDLIBS)

# Kbuild writes beside its sources, so it gets copies.
define BUILD_TEST_MODULE
@mkdir -p $(@D)
cp $(filter %.c %.h,$^) $(@D)
printf 'obj-m := $(@F:.ko=.o)\nccflags-y := -Werror\n' >$(@D)/Kbuild
$(MAKE) -s -C '$(KERNEL_HEADERS)' M='$(abspath $(@D))' CONFIG_DEBUG_INFO_BTF_MODULES= $(SPARSE) modules
@touch $@
endef

$(CORE_CALLS): tests/firmware/core_calls.c tests/firmware/addresses.h $(TRY_CALL) $(KERNEL_DIR)/release
	+$(BUILD_TEST_MODULE)

include tests/hostile/hostile.mk

FIRMWARE_GUESTS := firmware-vcpus firmware-memory firmware-hv-storm
VM_TARGETS += $(FIRMWARE_GUESTS) firmware-launch
.PHONY: $(FIRMWARE_GUESTS) firmware-launch

$(FIRMWARE_GUESTS): $(RUN_CASES) $(FIRMWARE_APP) $(CORE_CALLS) $(IMAGES)/probe.enclave

# APIC IDs 0, 1, 2 and 4, a timer that resumes VMPL0 without a call, and COCONUT's level and features.
# The hostile cases come last, because they leave a vCPU offline.
firmware-vcpus: $(HOSTILE_FILES)
	GUEST_VMPL=2 CASES=the_level,every_vcpu,apic_ids,hot_plug,no_call,core_calls,host::,guest:: \
	$(RUN_CASES) $(FIRMWARE_APP) $(HOSTILE_APPS) -- --cpus 4 --memory 512M \
		--sim wake-vmpl0=on --sim ghcb-features=0x37 --sim hostile=take-orders \
		--qemu-arg=-smp --qemu-arg=sockets=2,cores=3,maxcpus=6 \
		--qemu-arg=-fw_cfg --qemu-arg=opt/org.nestedsgx/guest-vmpl,string=2 $(RUN_FLAGS)

# Both sizes of host page, most RAM above 4 GiB, and a BIOS that gives PCI devices no addresses.
firmware-memory:
	CASES=the_boot,high_memory,core_calls,tsc_frequency \
	$(RUN_CASES) $(FIRMWARE_APP) -- --memory 1G --epc 8M --sim host-pages=mixed \
		--qemu-arg=-machine --qemu-arg=max-ram-below-4g=192M --kernel-arg swiotlb=8192 \
		--qemu-arg=-bios --qemu-arg=qboot.rom --watchdog 300 $(RUN_FLAGS)

firmware-hv-storm:
	CASES=no_call,every_vcpu,the_storm \
	$(RUN_CASES) $(FIRMWARE_APP) -- --memory 512M --sim hv-storm=1000 --watchdog 300 $(RUN_FLAGS)

MOCK_OVMF := $(TESTS)/mock-ovmf.fd

$(MOCK_OVMF): tests/firmware/ovmf.S
	@mkdir -p $(@D)
	$(CC) -c -o $@.o $<
	objcopy -O binary -j .text $@.o $@

firmware-launch: $(RUN_CASES) $(MOCK_OVMF)
	IGVM=$(LIB)/svsm.igvm OVMF=$(MOCK_OVMF) $(RUN_CASES) --on-host tests/firmware/launch.sh
