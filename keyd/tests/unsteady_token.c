/*
 * A PKCS#11 module in front of the one that TOKEN_MODULE names, to make it slow or make it fail.
 *
 * TOKEN_DELAY_US is added to each call that a request needs, as a network's round trip would be.
 * While TOKEN_FAULTS/kill-NAME exists, a call of that function kills the process. While
 * TOKEN_FAULTS/fail-NAME exists, it fails.
 */
#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <p11-kit-1/p11-kit/pkcs11.h>

static CK_FUNCTION_LIST *real, ours;

static bool is_asked(const char *fault, const char *function)
{
	const char *folder = getenv("TOKEN_FAULTS");
	char path[PATH_MAX];

	return folder && snprintf(path, sizeof(path), "%s/%s-%s", folder, fault, function) > 0 &&
	       !access(path, F_OK);
}

static bool goes_on(const char *function)
{
	const char *delay = getenv("TOKEN_DELAY_US");

	if (delay)
		usleep(atoi(delay));
	if (is_asked("kill", function))
		raise(SIGKILL);
	return !is_asked("fail", function);
}

#define EACH_FUNCTION(X) \
	X(C_SignInit, (CK_ULONG s, CK_MECHANISM *m, CK_ULONG k), (s, m, k)) \
	X(C_Sign, (CK_ULONG s, CK_BYTE *d, CK_ULONG n, CK_BYTE *o, CK_ULONG *l), (s, d, n, o, l)) \
	X(C_CreateObject, (CK_ULONG s, CK_ATTRIBUTE *t, CK_ULONG n, CK_ULONG *o), (s, t, n, o)) \
	X(C_DestroyObject, (CK_ULONG s, CK_ULONG o), (s, o)) \
	X(C_FindObjectsInit, (CK_ULONG s, CK_ATTRIBUTE *t, CK_ULONG n), (s, t, n)) \
	X(C_FindObjects, (CK_ULONG s, CK_ULONG *o, CK_ULONG n, CK_ULONG *l), (s, o, n, l)) \
	X(C_FindObjectsFinal, (CK_ULONG s), (s))

#define WRAP(name, parameters, arguments) \
	static CK_RV our_##name parameters \
	{ \
		return goes_on(#name) ? real->name arguments : CKR_DEVICE_ERROR; \
	}
EACH_FUNCTION(WRAP)

CK_RV C_GetFunctionList(CK_FUNCTION_LIST **list)
{
	void *module = dlopen(getenv("TOKEN_MODULE"), RTLD_NOW | RTLD_DEEPBIND);
	CK_C_GetFunctionList get = module ? dlsym(module, "C_GetFunctionList") : NULL;

	if (!get || get(&real))
		return CKR_GENERAL_ERROR;
	ours = *real;
#define INSTALL(name, parameters, arguments) ours.name = our_##name;
	EACH_FUNCTION(INSTALL)
	*list = &ours;
	return CKR_OK;
}
