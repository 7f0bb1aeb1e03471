//! `nestedsgx-snp-conformance GUEST SCENARIO OUTPUT` writes an IGVM file that runs one scenario of
//! the conformance guest, and prints the file's measurement.

use nestedsgx_snp_conformance::{DIRECT_VMSA, build};
use std::error::Error;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, guest, scenario, output] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("give GUEST SCENARIO OUTPUT".into());
    };
    let firmware = build(&fs::read(guest)?, scenario.parse()?, vec![], DIRECT_VMSA);
    fs::write(output, firmware.file)?;
    let digits = firmware.measurement.map(|byte| format!("{byte:02x}"));
    println!("{}", digits.concat());
    Ok(())
}
