import socket
import unittest
from pathlib import Path

from nestedsgx import Verifier

SAMPLES = Path(__file__).parents[2] / "samples"
SETTINGS = SAMPLES / "expected.toml"
QUOTE = (SAMPLES / "quote.bin").read_bytes()
MRENCLAVE = QUOTE[112:144]


class VerifierTest(unittest.TestCase):
    def test_a_quote_verifies_as_bytes_or_text(self):
        for evidence in QUOTE, bytearray(QUOTE), QUOTE.hex().upper() + "\r\n":
            verdict = Verifier(settings=SETTINGS).verify(evidence)
            self.assertTrue(verdict, verdict)
            self.assertEqual(verdict.report_data, QUOTE[368:432])
            self.assertEqual(verdict.to_dict()["enclave"]["mrenclave"], MRENCLAVE.hex())

    def test_a_refusal_is_false_and_gives_no_report_data(self):
        changed = QUOTE[:400] + b"x" + QUOTE[401:]
        verdict = Verifier(settings=SETTINGS).verify(changed)
        self.assertFalse(verdict)
        self.assertEqual(verdict.cause, "bad_quote_signature")
        self.assertIsNone(verdict.report_data)

    def test_nothing_is_trusted_by_default(self):
        self.assertEqual(Verifier().verify(QUOTE).cause, "simulated")
        verdict = Verifier(allow_simulated=True).verify(QUOTE)
        self.assertEqual(verdict.cause, "firmware_not_named")

    def test_each_kind_of_expectation_is_held(self):
        def cause(**expected):
            return Verifier(settings=SETTINGS, **expected).verify(QUOTE).cause

        self.assertIsNone(cause(mrenclave=[bytes(32), MRENCLAVE.hex()]))
        self.assertEqual(cause(mrenclave=bytes(32)), "identity_mismatch")
        self.assertEqual(cause(min_svn=999), "svn_too_old")
        self.assertEqual(cause(allow_simulated=False), "simulated")

    def test_a_mistake_raises_and_turns_no_check_off(self):
        self.assertRaisesRegex(TypeError, "mrenclave", Verifier, mrenclave=None)
        self.assertRaisesRegex(ValueError, "empty", Verifier, mrenclave=[])
        self.assertRaisesRegex(ValueError, "not an expectation", Verifier, mrenclav="0")
        self.assertRaises(ValueError, Verifier, certs=[b"no certificate"])
        self.assertRaises(FileNotFoundError, Verifier, settings=SAMPLES / "none")

    def test_a_silent_server_times_out(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
            self.assertRaises(OSError, Verifier().verify_server, address, 0.2)
