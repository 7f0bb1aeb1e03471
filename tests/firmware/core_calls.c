// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Gives the SVSM core protocol arguments that it must refuse, and loads only if
 * it does. svsm/core has the full set of cases. This one shows that the real
 * firmware's record describes the real launch.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/io.h>
#include <linux/module.h>
#include <asm/msr.h>
#include <asm/sev.h>
#include <asm/svm.h>

#include "addresses.h"
#include "try_call.h"

#define WITHDRAW_MEM	5
#define VALIDATE	4
#define UNCHANGED	0x80001010

static ulong epc;
module_param(epc, ulong, 0);
static uint vmpl;
module_param(vmpl, uint, 0);

static bool failed;

#define EXPECT(value, wanted) expect(value, wanted, #value)

static void expect(u64 value, u64 wanted, const char *text)
{
	if (value != wanted) {
		pr_err("%s is %#llx, not %#llx\n", text, value, wanted);
		failed = true;
	}
}

/* R8, the APIC ID of CREATE_VCPU, is 0. */
static u32 call(u64 rax, u64 rcx, u64 rdx)
{
	struct raw_call raw = { .rax = rax, .rcx = rcx, .rdx = rdx };

	while (!try_call(&raw))
		;
	return raw.rax;
}

static u32 change(u64 *list, u64 entry)
{
	list[0] = 1;
	list[1] = entry;
	return call(SVSM_CORE_PVALIDATE, __pa(list), 0);
}

static void check_foreign(u64 *page, u64 address)
{
	pr_info("trying %#llx\n", address);
	EXPECT(change(page, address), SVSM_ERR_INVALID_ADDRESS);
	EXPECT(change(page, address | VALIDATE), SVSM_ERR_INVALID_ADDRESS);
	EXPECT(call(SVSM_CORE_PVALIDATE, address, 0), SVSM_ERR_INVALID_ADDRESS);
	EXPECT(call(SVSM_CORE_REMAP_CA, address, 0), SVSM_ERR_INVALID_ADDRESS);
	EXPECT(call(SVSM_CORE_CREATE_VCPU, address, __pa(page)), SVSM_ERR_INVALID_ADDRESS);
	EXPECT(call(SVSM_CORE_CREATE_VCPU, __pa(page), address), SVSM_ERR_INVALID_ADDRESS);
	EXPECT(call(SVSM_CORE_DELETE_VCPU, address, 0), SVSM_ERR_INVALID_PARAMETER);
	EXPECT(call(WITHDRAW_MEM, address, 0), SVSM_ERR_INVALID_ADDRESS);
}

static void check_own(u64 *list, u64 *page)
{
	struct sev_es_save_area *vmsa = (void *)page;

	vmsa->efer = EFER_SVME;
	vmsa->sev_features = __rdmsr(MSR_AMD64_SEV) >> 2;
	vmsa->vmpl = 0;
	EXPECT(call(SVSM_CORE_CREATE_VCPU, __pa(vmsa), __pa(list)), SVSM_ERR_INVALID_PARAMETER);

	page[0] = 7;
	EXPECT(change(list, __pa(page) | VALIDATE), UNCHANGED);
	EXPECT(page[0], 7);
	EXPECT(change(list, __pa(page)), SVSM_SUCCESS);
	EXPECT(call(WITHDRAW_MEM, __pa(page), 0), SVSM_ERR_INVALID_ADDRESS);
	EXPECT(change(list, __pa(page) | VALIDATE), SVSM_SUCCESS);
	EXPECT(page[0], 0);
}

static void check_keys(struct snp_secrets_page *secrets)
{
	const u8 *keys[] = { secrets->vmpck0, secrets->vmpck1, secrets->vmpck2, secrets->vmpck3 };

	for (uint level = 0; level < ARRAY_SIZE(keys); level++)
		EXPECT(!memchr_inv(keys[level], 0, VMPCK_KEY_LEN), level < vmpl);
}

static int __init core_calls_init(void)
{
	struct snp_secrets_page *secrets = (__force void *)ioremap_encrypted(GUEST_SECRETS, PAGE_SIZE);
	u64 *pages = (u64 *)__get_free_pages(GFP_KERNEL | __GFP_ZERO, 1);

	if (secrets && pages) {
		const u64 foreign[] = {
			OWN_SECRETS, OWN_IMAGE, OWN_VMSA, OWN_SHARED, FIRST_VMSA, UEFI,
			secrets->svsm_base, epc,
			secrets->svsm_base + secrets->svsm_size - PAGE_SIZE,
			epc | sme_me_mask, __pa(pages) | sme_me_mask, PAGE_MASK,
		};

		for (uint i = 0; i < ARRAY_SIZE(foreign); i++)
			check_foreign(pages, foreign[i]);
		check_own(pages, pages + PAGE_SIZE / sizeof(*pages));
		check_keys(secrets);
	} else {
		failed = true;
	}
	iounmap((__force void __iomem *)secrets);
	free_pages((ulong)pages, 1);
	return failed ? -EINVAL : 0;
}
module_init(core_calls_init);

MODULE_DESCRIPTION("Tests the SVSM core protocol");
MODULE_LICENSE("Dual MIT/GPL");
