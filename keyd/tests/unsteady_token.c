/*
 * A PKCS#11 module in front of the one that TOKEN_MODULE names, to make it slow or make it fail.
 *
 * TOKEN_DELAY_US is added to each call that a request needs, as a network's round trip would be.
 * While TOKEN_FAULTS/kill-NAME exists, a call of that function kills the process. While
 * TOKEN_FAULTS/fail-NAME exists, it fails. lose-before-NAME and lose-after-NAME make one call close
 * every session and fail, before or after it takes effect. Each login adds a byte to
 * TOKEN_FAULTS/logins, if that exists.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <p11-kit-1/p11-kit/pkcs11.h>

static CK_FUNCTION_LIST *real, ours;

static const char *path_of(char path[PATH_MAX], const char *name, const char *function)
{
	const char *folder = getenv("TOKEN_FAULTS");

	if (!folder)
		return "";
	snprintf(path, PATH_MAX, "%s/%s%s", folder, name, function);
	return path;
}

static bool is_asked(const char *fault, const char *function)
{
	char path[PATH_MAX];

	return !access(path_of(path, fault, function), F_OK);
}

/* Sessions must not be closed under a call that is running, so a loss waits for those. */
static pthread_rwlock_t calls = PTHREAD_RWLOCK_INITIALIZER;

static bool loses_sessions(const char *fault, const char *function, CK_ULONG session)
{
	char path[PATH_MAX];
	CK_SESSION_INFO info;

	if (unlink(path_of(path, fault, function)))
		return false;
	pthread_rwlock_wrlock(&calls);
	if (!real->C_GetSessionInfo(session, &info))
		real->C_CloseAllSessions(info.slotID);
	pthread_rwlock_unlock(&calls);
	return true;
}

static bool goes_on(const char *function)
{
	const char *delay = getenv("TOKEN_DELAY_US");

	if (delay)
		usleep(atoi(delay));
	if (is_asked("kill-", function))
		raise(SIGKILL);
	return !is_asked("fail-", function);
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
		CK_RV result; \
		\
		if (!goes_on(#name)) \
			return CKR_DEVICE_ERROR; \
		loses_sessions("lose-before-", #name, s); \
		pthread_rwlock_rdlock(&calls); \
		result = real->name arguments; \
		pthread_rwlock_unlock(&calls); \
		return loses_sessions("lose-after-", #name, s) ? CKR_DEVICE_REMOVED : result; \
	}
EACH_FUNCTION(WRAP)

static CK_RV log_in(CK_ULONG session, CK_ULONG user, CK_BYTE *pin, CK_ULONG length)
{
	bool fails = is_asked("fail-", "C_Login");
	char path[PATH_MAX];
	int logins = open(path_of(path, "logins", ""), O_WRONLY | O_APPEND);

	if (logins >= 0 && (write(logins, ".", 1) != 1 || close(logins)))
		return CKR_GENERAL_ERROR;
	return fails ? CKR_DEVICE_ERROR : real->C_Login(session, user, pin, length);
}

CK_RV C_GetFunctionList(CK_FUNCTION_LIST **list)
{
	void *module = dlopen(getenv("TOKEN_MODULE"), RTLD_NOW | RTLD_DEEPBIND);
	CK_C_GetFunctionList get = module ? dlsym(module, "C_GetFunctionList") : NULL;

	if (!get || get(&real))
		return CKR_GENERAL_ERROR;
	ours = *real;
#define INSTALL(name, parameters, arguments) ours.name = our_##name;
	EACH_FUNCTION(INSTALL)
	ours.C_Login = log_in;
	*list = &ours;
	return CKR_OK;
}
