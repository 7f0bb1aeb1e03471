/*
 * A PKCS#11 module in front of the one that TOKEN_MODULE names, which refuses what a real token
 * refuses. TOKEN_KIND names that token:
 *
 * yubihsm:  a YubiHSM 2, by pkcs11/yubihsm_pkcs11.c and util_pkcs11.c of Yubico's yubihsm-shell.
 * cloudhsm: AWS CloudHSM, by the tables of attributes in its user guide. They list no data object.
 *
 * With TOKEN_SEARCHES_PRIVATE set, the first is instead a token whose data objects are really public.
 * An attribute that is not listed below is refused, also where the real token might take it.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include <p11-kit-1/p11-kit/pkcs11.h>

#define MAX_ATTRIBUTES 32
#define END { 0, NONE }

enum value { NONE, ANY, ONLY_FALSE, ONLY_TRUE };

struct rule {
	CK_ATTRIBUTE_TYPE type;
	enum value value;
};

struct kind {
	struct rule public_key[16], private_key[16], secret[20], data[8], search[12];
	CK_KEY_TYPE secret_type;
};

#define NAMES { CKA_CLASS, ANY }, { CKA_LABEL, ANY }, { CKA_ID, ANY }, { CKA_TOKEN, ANY }
#define SIGNING_KEY NAMES, { CKA_KEY_TYPE, ANY }, { CKA_SIGN, ANY }, { CKA_EXTRACTABLE, ANY }, \
	{ CKA_PRIVATE, ONLY_TRUE }
#define PUBLIC_KEY NAMES, { CKA_KEY_TYPE, ANY }, { CKA_EC_PARAMS, ANY }, { CKA_VERIFY, ANY }

static const struct kind yubihsm = {
	.public_key = { PUBLIC_KEY, { CKA_PRIVATE, ONLY_FALSE }, END },
	.private_key = { SIGNING_KEY, { CKA_SENSITIVE, ONLY_TRUE }, { CKA_DERIVE, ANY },
			 { CKA_DECRYPT, ONLY_FALSE }, { CKA_UNWRAP, ONLY_FALSE }, END },
	.secret = { SIGNING_KEY, { CKA_SENSITIVE, ONLY_TRUE }, { CKA_DERIVE, ONLY_FALSE },
		    { CKA_ENCRYPT, ONLY_FALSE }, { CKA_DECRYPT, ONLY_FALSE },
		    { CKA_WRAP, ONLY_FALSE }, { CKA_UNWRAP, ONLY_FALSE }, END },
	.data = { NAMES, { CKA_VALUE, ANY }, { CKA_PRIVATE, ONLY_FALSE }, END },
	.search = { SIGNING_KEY, { CKA_SENSITIVE, ANY }, { CKA_DECRYPT, ANY },
		    { CKA_UNWRAP, ANY }, END },
	.secret_type = CKK_SHA256_HMAC,
};

static const struct kind cloudhsm = {
	.public_key = { PUBLIC_KEY, { CKA_PRIVATE, ONLY_TRUE }, END },
	.private_key = { SIGNING_KEY, { CKA_SENSITIVE, ANY }, { CKA_DERIVE, ANY },
			 { CKA_DECRYPT, ANY }, { CKA_UNWRAP, ANY }, END },
	.secret = { SIGNING_KEY, { CKA_SENSITIVE, ANY }, { CKA_DERIVE, ANY },
		    { CKA_VALUE_LEN, ANY }, END },
	.data = { END },
	.search = { SIGNING_KEY, { CKA_SENSITIVE, ANY }, { CKA_DERIVE, ANY }, END },
	.secret_type = CKK_GENERIC_SECRET,
};

static CK_FUNCTION_LIST *real, ours;
static const struct kind *kind;

static CK_RV check(const struct rule *rules, const CK_ATTRIBUTE *template, CK_ULONG count)
{
	if (count >= MAX_ATTRIBUTES)
		return CKR_ARGUMENTS_BAD;
	for (CK_ULONG i = 0; i < count; i++) {
		const struct rule *rule = rules;

		while (rule->value != NONE && rule->type != template[i].type)
			rule++;
		if (rule->value == NONE)
			return CKR_ATTRIBUTE_TYPE_INVALID;
		if (rule->value != ANY &&
		    *(CK_BBOOL *)template[i].pValue != (rule->value == ONLY_TRUE))
			return CKR_ATTRIBUTE_VALUE_INVALID;
	}
	return CKR_OK;
}

static bool has(const CK_ATTRIBUTE *template, CK_ULONG count, CK_ATTRIBUTE_TYPE type, CK_ULONG value)
{
	for (CK_ULONG i = 0; i < count; i++)
		if (template[i].type == type)
			return *(CK_ULONG *)template[i].pValue == value;
	return false;
}

/* Copies a template without one attribute, and returns the copy's length. */
static CK_ULONG copy_without(CK_ATTRIBUTE *copy, const CK_ATTRIBUTE *template, CK_ULONG count,
			     CK_ATTRIBUTE_TYPE type)
{
	CK_ULONG length = 0;

	for (CK_ULONG i = 0; i < count; i++)
		if (template[i].type != type)
			copy[length++] = template[i];
	return length;
}

static CK_RV generate_key_pair(CK_ULONG session, CK_MECHANISM *mechanism, CK_ATTRIBUTE *public,
			       CK_ULONG public_count, CK_ATTRIBUTE *private, CK_ULONG private_count,
			       CK_ULONG *public_key, CK_ULONG *private_key)
{
	return check(kind->public_key, public, public_count) ?:
	       check(kind->private_key, private, private_count) ?:
	       real->C_GenerateKeyPair(session, mechanism, public, public_count, private,
				       private_count, public_key, private_key);
}

static CK_RV generate_key(CK_ULONG session, CK_MECHANISM *mechanism, CK_ATTRIBUTE *template,
			  CK_ULONG count, CK_ULONG *key)
{
	CK_ULONG generic = CKK_GENERIC_SECRET, bytes = 32;
	CK_RV refusal = check(kind->secret, template, count);
	CK_ATTRIBUTE copy[MAX_ATTRIBUTES + 1];

	if (!has(template, count, CKA_KEY_TYPE, kind->secret_type))
		return CKR_ATTRIBUTE_VALUE_INVALID;
	if (refusal || kind == &cloudhsm)
		return refusal ?: real->C_GenerateKey(session, mechanism, template, count, key);
	/* SoftHSM2 generates only generic secrets. */
	count = copy_without(copy, template, count, CKA_KEY_TYPE);
	copy[count++] = (CK_ATTRIBUTE){ CKA_KEY_TYPE, &generic, sizeof(generic) };
	copy[count++] = (CK_ATTRIBUTE){ CKA_VALUE_LEN, &bytes, sizeof(bytes) };
	return real->C_GenerateKey(session, mechanism, copy, count, key);
}

static CK_RV create_object(CK_ULONG session, CK_ATTRIBUTE *template, CK_ULONG count,
			   CK_ULONG *object)
{
	CK_RV refusal = check(kind->data, template, count);
	CK_ATTRIBUTE copy[MAX_ATTRIBUTES];
	CK_BBOOL private = CK_FALSE;

	if (refusal)
		return refusal;
	count = copy_without(copy, template, count, CKA_PRIVATE);
	copy[count++] = (CK_ATTRIBUTE){ CKA_PRIVATE, &private, sizeof(private) };
	return real->C_CreateObject(session, copy, count, object);
}

static CK_RV find_objects_init(CK_ULONG session, CK_ATTRIBUTE *template, CK_ULONG count)
{
	CK_ATTRIBUTE copy[MAX_ATTRIBUTES], nothing = { CKA_LABEL, "?", 1 };
	CK_RV refusal = check(kind->search, template, count);

	if (kind == &cloudhsm && has(template, count, CKA_CLASS, CKO_DATA))
		return CKR_ATTRIBUTE_VALUE_INVALID;
	if (kind == &cloudhsm)
		return refusal ?: real->C_FindObjectsInit(session, template, count);
	/* A YubiHSM 2 finds nothing by an attribute that it does not know, and ignores this one. */
	if (refusal == CKR_ATTRIBUTE_TYPE_INVALID)
		return real->C_FindObjectsInit(session, &nothing, 1);
	if (getenv("TOKEN_SEARCHES_PRIVATE"))
		return real->C_FindObjectsInit(session, template, count);
	count = copy_without(copy, template, count, CKA_PRIVATE);
	return real->C_FindObjectsInit(session, copy, count);
}

/* CloudHSM's keys have no attributes for uses that their type rules out. */
static CK_RV get_attribute_value(CK_ULONG session, CK_ULONG object, CK_ATTRIBUTE *template,
				 CK_ULONG count)
{
	CK_RV result = real->C_GetAttributeValue(session, object, template, count);

	for (CK_ULONG i = 0; i < count && kind == &cloudhsm; i++) {
		CK_ATTRIBUTE_TYPE type = template[i].type;

		if (type == CKA_ENCRYPT || type == CKA_DECRYPT || type == CKA_WRAP) {
			template[i].ulValueLen = CK_UNAVAILABLE_INFORMATION;
			result = CKR_ATTRIBUTE_TYPE_INVALID;
		}
	}
	return result;
}

static CK_RV open_session(CK_ULONG slot, CK_FLAGS flags, void *context, CK_NOTIFY notify,
			  CK_ULONG *session)
{
	if (kind == &cloudhsm && !(flags & CKF_RW_SESSION))
		return CKR_FUNCTION_FAILED;
	return real->C_OpenSession(slot, flags, context, notify, session);
}

CK_RV C_GetFunctionList(CK_FUNCTION_LIST **list)
{
	void *module = dlopen(getenv("TOKEN_MODULE"), RTLD_NOW | RTLD_DEEPBIND);
	CK_C_GetFunctionList get = module ? dlsym(module, "C_GetFunctionList") : NULL;
	const char *name = getenv("TOKEN_KIND") ?: "";

	kind = !strcmp(name, "yubihsm") ? &yubihsm : !strcmp(name, "cloudhsm") ? &cloudhsm : NULL;
	if (!kind || !get || get(&real))
		return CKR_GENERAL_ERROR;
	ours = *real;
	ours.C_GenerateKeyPair = generate_key_pair;
	ours.C_GenerateKey = generate_key;
	ours.C_CreateObject = create_object;
	ours.C_FindObjectsInit = find_objects_init;
	ours.C_GetAttributeValue = get_attribute_value;
	ours.C_OpenSession = open_session;
	*list = &ours;
	return CKR_OK;
}
