APT_PACKAGES += qemu-system-x86 kmod libelf1
