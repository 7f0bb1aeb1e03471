/* The launch puts the scenario, secrets, CPUID and parameter pages just below the image. */
SECTIONS
{
	. = 0x800000;
	scenario = . - 0x4000;
	secrets = . - 0x3000;
	cpuid_page = . - 0x2000;
	parameters = . - 0x1000;
	image_start = .;
	.image : { *(.entry) *(.text .text.* .rodata .rodata.* .data .bss) . = ALIGN(4096); }
	image_end = .;
	/DISCARD/ : { *(*) }
}
