// Command verify checks NestedSGX evidence through the C library, as a relying party would.
//
//	verify [-certs PATH] [-at SECONDS] SETTINGS.toml EVIDENCE
//
// It prints the report data of evidence that is verified. Otherwise it prints why not, and exits
// with status 1.
package main

// #cgo LDFLAGS: -lnestedsgx_verify
// #include <stdlib.h>
// #include <nestedsgx_verify.h>
import "C"

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"unsafe"
)

// Verifier holds a relying party's settings. Once it is set up, goroutines may share it.
type Verifier struct {
	handle *C.struct_nestedsgx_verifier
}

// Close frees the verifier.
func (v Verifier) Close() {
	C.nestedsgx_verifier_free(v.handle)
}

// Expect sets the expectations in a TOML text.
func (v Verifier) Expect(toml []byte) error {
	// C would stop reading there, and the expectations after it would go unchecked.
	if bytes.IndexByte(toml, 0) >= 0 {
		return errors.New("the settings hold a NUL byte: save them as UTF-8")
	}
	text := C.CString(string(toml))
	defer C.free(unsafe.Pointer(text))
	return asError(C.nestedsgx_verifier_expect_toml(v.handle, text))
}

// LoadCerts adds the certificates and revocation lists in a file or a folder.
func (v Verifier) LoadCerts(path string) error {
	text := C.CString(path)
	defer C.free(unsafe.Pointer(text))
	return asError(C.nestedsgx_verifier_load_certs(v.handle, text))
}

// Verify returns the 64 bytes of report data, which the caller compares with its nonce and key.
func (v Verifier) Verify(evidence []byte) ([]byte, error) {
	copied := C.CBytes(evidence)
	defer C.free(copied)
	verdict := C.nestedsgx_verify(v.handle, copied, C.size_t(len(evidence)))
	defer C.nestedsgx_verdict_free(verdict)
	if !C.nestedsgx_verdict_verified(verdict) {
		return nil, asError(C.nestedsgx_verdict_text(verdict))
	}
	return C.GoBytes(unsafe.Pointer(C.nestedsgx_verdict_report_data(verdict)), 64), nil
}

func asError(reason *C.char) error {
	if reason == nil {
		return nil
	}
	return errors.New(C.GoString(reason))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	log.SetFlags(0)
	certs := flag.String("certs", "", "a file or a folder with AMD's certificates")
	at := flag.Uint64("at", 0, "verify at this time, in Unix seconds")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("usage: verify [-certs PATH] [-at SECONDS] SETTINGS.toml EVIDENCE")
	}
	settings, err := os.ReadFile(flag.Arg(0))
	check(err)
	evidence, err := os.ReadFile(flag.Arg(1))
	check(err)

	verifier := Verifier{C.nestedsgx_verifier_new()}
	defer verifier.Close()
	check(verifier.Expect(settings))
	if *certs != "" {
		check(verifier.LoadCerts(*certs))
	}
	if *at != 0 {
		C.nestedsgx_verifier_set_time(verifier.handle, C.uint64_t(*at))
	}
	reportData, err := verifier.Verify(evidence)
	check(err)
	fmt.Printf("%x\n", reportData)
}
