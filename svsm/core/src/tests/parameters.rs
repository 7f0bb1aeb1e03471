use super::device::{Items, directory};
use crate::parameters::{Error, Parameters};

fn device(cpus: [u16; 2], files: &[(&str, &str)]) -> Items {
    let names: Vec<_> = files
        .iter()
        .map(|file| format!("opt/org.nestedsgx/{}", file.0))
        .collect();
    let files: Vec<_> = (names.iter().zip(files))
        .map(|(name, file)| (&name[..], file.1.as_bytes()))
        .collect();
    let directory = directory(&files);
    let mut named = vec![&directory[..]];
    named.extend(files.iter().map(|file| file.1));
    let [present, most] = cpus.map(u16::to_le_bytes);
    Items::new([&present, &most], &named)
}

fn refusal(cpus: u16, files: &[(&str, &str)]) -> String {
    Parameters::read(&device([cpus, 0], files))
        .unwrap_err()
        .to_string()
}

#[test]
fn a_launch_with_no_files_has_the_defaults_and_room_for_its_vcpus() {
    for (cpus, vcpus) in [([0, 0], 1), ([2, 6], 6), ([248, 0], 248), ([4, 999], 248)] {
        let expected = Parameters {
            vcpus,
            epc_bytes: 64 << 20,
            guest_vmpl: 1,
            cpusvn: None,
            measurement: None,
        };
        assert_eq!(Parameters::read(&device(cpus, &[])), Ok(expected));
    }
}

#[test]
fn each_file_is_found_by_its_whole_name_and_no_failed_transfer_is_believed() {
    let (cpusvn, measurement) = ("c5".repeat(16), "4D".repeat(48) + "\n");
    let mut files = vec![("guest-vmpl-old", "0"); 40];
    files.extend([
        ("guest-vmpl", "3"),
        ("epc-size", "4096"),
        ("cpusvn", &cpusvn),
        ("measurement", &measurement),
    ]);
    let device = device([1, 1], &files);
    let expected = Parameters {
        vcpus: 1,
        epc_bytes: 4096,
        guest_vmpl: 3,
        cpusvn: Some([0xc5; 16]),
        measurement: Some([0x4d; 48]),
    };
    device.failing_transfer.set(1000);
    assert_eq!(Parameters::read(&device), Ok(expected));
    for transfer in 1..=1000 - device.failing_transfer.get() {
        device.failing_transfer.set(transfer);
        assert_eq!(Parameters::read(&device), Err(Error::Device));
    }
}

#[test]
fn a_bad_parameter_is_refused_by_name() {
    let long = "0".repeat(129);
    for (file, cause) in [
        (
            ("guest-vmpl", "0"),
            "guest-vmpl is 0, and must be 1, 2 or 3",
        ),
        (
            ("guest-vmpl", "257"),
            "guest-vmpl is 257, and must be 1, 2 or 3",
        ),
        (("epc-size", "64M"), "epc-size must be a decimal number"),
        (("epc-size", &long), "epc-size must be a decimal number"),
        (("cpusvn", "00"), "cpusvn must be 32 hex digits"),
        (("measurement", ""), "measurement must be 96 hex digits"),
    ] {
        assert_eq!(refusal(1, &[file]), format!("opt/org.nestedsgx/{cause}"));
    }
    assert!(refusal(249, &[]).contains("249 vCPUs, and at most 248"));
}
