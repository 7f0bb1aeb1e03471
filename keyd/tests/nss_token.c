/*
 * NSS's software token as an ordinary PKCS#11 module, on the database in the folder `nss`.
 *
 * NSS takes its folder only as an argument of C_Initialize. It also calls no key local, so unless
 * NSS_UNCHANGED is set, this answers CKA_LOCAL with CKA_NEVER_EXTRACTABLE.
 */
#include <dlfcn.h>
#include <stdlib.h>

#include <p11-kit-1/p11-kit/pkcs11.h>

static CK_FUNCTION_LIST *real, ours;

static CK_RV initialize(void *arguments)
{
	/* NSS has its parameters where the standard has pReserved, and that field after them. */
	struct {
		CK_C_INITIALIZE_ARGS standard;
		void *reserved;
	} extended = { *(CK_C_INITIALIZE_ARGS *)arguments, NULL };

	extended.standard.pReserved = "configdir='sql:nss' dbTokenDescription='keys'";
	return real->C_Initialize(&extended);
}

static CK_RV get_attribute_value(CK_ULONG session, CK_ULONG object, CK_ATTRIBUTE *template,
				 CK_ULONG count)
{
	CK_RV result;

	if (count != 1 || template->type != CKA_LOCAL || getenv("NSS_UNCHANGED"))
		return real->C_GetAttributeValue(session, object, template, count);
	template->type = CKA_NEVER_EXTRACTABLE;
	result = real->C_GetAttributeValue(session, object, template, count);
	template->type = CKA_LOCAL;
	return result;
}

CK_RV C_GetFunctionList(CK_FUNCTION_LIST **list)
{
	void *module = dlopen("libsoftokn3.so", RTLD_NOW | RTLD_DEEPBIND);
	CK_C_GetFunctionList get = module ? dlsym(module, "C_GetFunctionList") : NULL;

	if (!get || get(&real))
		return CKR_GENERAL_ERROR;
	ours = *real;
	ours.C_Initialize = initialize;
	ours.C_GetAttributeValue = get_attribute_value;
	*list = &ours;
	return CKR_OK;
}
