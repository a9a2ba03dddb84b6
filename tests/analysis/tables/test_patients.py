from analysis.tables.patients import patient_columns, patient_problems


def test_columns_that_may_name_the_patient_are_found_with_the_surest_first():
    header = ["image", "MRN", "patient_age", "anon_patient_code", "PatientID", "label", "Patient No.", "site"]
    assert patient_columns(header) == ["PatientID", "Patient No.", "MRN", "anon_patient_code"]


def test_names_that_do_not_tell_patients_apart_are_problems():
    assert patient_problems(["7", "70", "7a", "1-12", "11-2", "7"]) == []
    alike, damaged = patient_problems(["007", "7", "p-1", "p1", "1.23E+11", "#REF!"])
    assert "'007' and '7'; 'p-1' and 'p1'" in alike and "'1.23E+11', '#REF!'" in damaged


def test_people_rank_before_their_visits():
    people = ["patient_identifier", "patientUUID", "patient_id_hash", "patient_id_x", "patient_ref", "subject_guid"]
    people += ["medical_record_number", "nhs_number", "hospital_number", "anon_id", "mrn"]
    header = ["visit_id", "donor", *people, "patient_age", "patient_DR_Level", "hospital"]
    assert sorted(patient_columns(header)[:-2]) == sorted(people)
    assert patient_columns(header)[-2:] == ["donor", "visit_id"]
