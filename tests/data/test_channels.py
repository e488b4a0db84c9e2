"""Headers as vendors and public data sets write them. `name>channel` marks what must be chosen."""

import pytest

from bladenet.data.channels import match_channels

LAYOUTS = {
    "Vestas": "Gen_RPM_Max|Gen_RPM_Avg>generator_speed|Gen_Bear_Temp_Avg>generator_bearing_temp|"
    "Gen_Bear2_Temp_Avg|Gen_Phase1_Temp_Avg>generator_winding_temp|Gen_SlipRing_Temp_Avg|"
    "Gen_Phase2_Temp_Avg>generator_winding_temp|Hyd_Oil_Temp_Avg>hydraulic_oil_temp|"
    "Gear_Oil_Temp_Avg>gear_oil_temp|Gear_Bear_Temp_Avg|Nac_Temp_Avg>nacelle_temp|Rtr_RPM_Std|"
    "Rtr_RPM_Avg>rotor_speed|Amb_WindSpeed_Min|Amb_WindSpeed_Avg>wind_speed|Amb_WindSpeed_Est_Avg|"
    "Amb_WindDir_Relative_Avg>yaw_error|Amb_WindDir_Abs_Avg>wind_direction|Cont_Top_Temp_Avg|"
    "Amb_Temp_Avg>ambient_temp|Prod_LatestAvg_ActPwrGen0|Prod_LatestAvg_TotActPwr|"
    "Prod_LatestAvg_TotReactPwr|HVTrafo_Phase1_Temp_Avg|Cont_Hub_Temp_Avg>hub_temp|"
    "Spin_Temp_Avg>spinner_temp|Blds_PitchAngle_Avg>pitch_angle|Grd_Prod_Pwr_Avg>power|"
    "Grd_Prod_Pwr_Max|Grd_Prod_PsblePwr_Avg|Grd_Prod_ReactPwr_Avg>reactive_power|"
    "Grd_Prod_CurPhse1_Avg>current|Grd_RtrInvPhase1_Temp_Avg|Nac_Direction_Avg>nacelle_direction",
    "Siemens": "wtc_AcWindSp_mean>wind_speed|wtc_AcWindSp_stddev|wtc_PrWindSp_mean|"
    "wtc_SeWindSp_mean|wtc_ActPower_mean>power|wtc_RawPower_mean|wtc_PowerRef_endvalue|"
    "wtc_ReactPwr_mean>reactive_power|wtc_GenRpm_mean>generator_speed|wtc_PitcRefA_mean|"
    "wtc_MainSRpm_mean>rotor_speed|wtc_PitcPosA_mean>pitch_angle|wtc_PitcPosB_mean>pitch_angle|"
    "wtc_AmbieTmp_mean>ambient_temp|wtc_NacelTmp_mean>nacelle_temp|wtc_GeOilTmp_mean>gear_oil_temp",
    "Greenbyte": "Wind speed (m/s)>wind_speed|Wind speed, Standard deviation (m/s)|"
    "Long Term Wind (m/s)|Wind speed Sensor 1 (m/s)|Density adjusted wind speed (m/s)|"
    "Vane position 1+2 (°)>yaw_error|Energy Export (kWh)|Power (kW)>power|Power, Minimum (kW)|"
    "Potential power default PC (kW)|Turbine Power setpoint (kW)|Power factor (cosphi)|"
    "Reactive power (kvar)>reactive_power|Nacelle ambient temperature (°C)>ambient_temp|"
    "Nacelle temperature (°C)>nacelle_temp|Ambient temperature (converter) (°C)|Temp. top box (°C)|"
    "Stator temperature 1 (°C)>generator_winding_temp|Gear oil inlet temperature (°C)|"
    "Generator bearing rear temperature (°C)>generator_bearing_temp|Rear bearing temperature (°C)|"
    "Generator bearing front temperature (°C)>generator_bearing_temp|Gearbox speed (RPM)|"
    "Rotor speed (RPM)>rotor_speed|Generator RPM (RPM)>generator_speed|Motor current axis 1 (A)|"
    "Blade angle (pitch position) A (°)>pitch_angle|Blade angle (pitch position) A, Max (°)|"
    "Current L1 / U (A)>current|Current L2 / V (A)>current|Current L3 / W (A)>current",
    "Enercon": "WEC: ava. windspeed>wind_speed|WEC: max. windspeed|WEC: ava. Rotation>rotor_speed|"
    "WEC: ava. Power>power|WEC: min. Power|WEC: Production kWh|WEC: ava. available P from wind|"
    "WEC: ava. reactive Power>reactive_power|WEC: ava. blade angle A>pitch_angle|Blade A temp.|"
    "Spinner temp.>spinner_temp|Nacelle ambient temp. 1|Ambient temp.>ambient_temp|Tower temp.",
    "ENGIE": "Ba_avg>pitch_angle|Ba_min|P_avg>power|P_std|Q_avg>reactive_power|S_avg|Cm_avg|"
    "Ds_avg>generator_speed|Gost_avg>gear_oil_temp|Ws1_avg|Ws2_avg|Ws_avg>wind_speed|Va1_avg|"
    "Va_avg>yaw_error|Ot_avg>ambient_temp|Yt_avg>nacelle_temp|Rs_avg>rotor_speed|Pas_avg|Rm_avg",
    "IEC 61400-25": "WTUR_W>power|WTUR.VAr>reactive_power|WTUR_SupWh|WMET_HorWdSpd>wind_speed|"
    "WMET.HorWdDirRel>yaw_error|WMET_EnvTmp>ambient_temp|WROT_BlPthAngVal>pitch_angle|"
    "WROT.RotSpd>rotor_speed|WGEN.Spd>generator_speed|WNAC_Dir>nacelle_direction",
    "Fuhrländer": "wnac_avg_WSpd1>wind_speed|wnac_avg_WSpd2>wind_speed|wnac_sdv_WSpd1|"
    "wgdc_avg_TriGri_PwrAt>power|wgdc_max_TriGri_PwrAt|wnac_avg_ExlTmp>ambient_temp",
    "Kaggle": "ActivePower>power|AmbientTemperatue>ambient_temp|BearingShaftTemperature|"
    "Blade1PitchAngle>pitch_angle|ControlBoxTemperature|GearboxOilTemperature>gear_oil_temp|"
    "GeneratorWinding1Temperature>generator_winding_temp|MainBoxTemperature|RotorRPM>rotor_speed",
    "NREL": "System power generated (K W)>power|wind speed at 100m (m/s)>wind_speed|"
    "Air temperature ('C)>ambient_temp",
    "CARE": "wind_speed_3_avg>wind_speed|wind_speed_3_std|power_30_avg>power|sensor_0_avg",
    "German": "Windgeschwindigkeit Ø [m/s]>wind_speed|Wind max. [m/s]|Wirkleistung [kW]>power|"
    "Blindleistung [kvar]>reactive_power|Außentemperatur [°C]>ambient_temp|Sollleistung|"
    "Rotordrehzahl [1/min]>rotor_speed|Blattwinkel 1>pitch_angle|Gondeltemperatur>nacelle_temp|"
    "Getriebeöltemperatur>gear_oil_temp|Generatordrehzahl (U/min)>generator_speed",
    "French": "Vitesse du vent moy.>wind_speed|Puissance active (kW)>power|Puissance théorique|"
    "Température extérieure>ambient_temp|Puissance réactive>reactive_power|"
    "Vitesse rotor (tr/min)>rotor_speed|Angle de pale>pitch_angle",
    "Spanish": "Velocidad del viento media 10 min>wind_speed|Potencia activa>power|Energía|"
    "Temperatura ambiente (ºC)>ambient_temp|Velocidad generador>generator_speed",
    "Nordic": "Vindhastighet>wind_speed|Effekt>power|Utetemperatur>ambient_temp",
    "Finnish": "Tuulennopeus>wind_speed|Teho>power|Ulkolämpötila>ambient_temp",
    "Chinese": "平均风速(m/s)>wind_speed|最大风速|有功功率(kW)>power|理论功率|"
    "无功功率>reactive_power|环境温度>ambient_temp|"
    "叶轮转速>rotor_speed|发电机转速>generator_speed|桨距角1>pitch_angle",
    "Historian": "NORD.T07.WindSpeed.10m_avg>wind_speed|NORD.T07.ActivePower.10m_avg>power|"
    "NORD.T07.Temp_Outside>ambient_temp|NORD.T07.ActivePowerSetpoint",
    "Terse": "ws>wind_speed|P>power|T>ambient_temp|RPM>rotor_speed|pitch>pitch_angle",
    "With units": "wind_ms>wind_speed|power_kw>power|temp_c>ambient_temp|rotor_rpm>rotor_speed",
    "Look-alikes": "Nacelle temp>nacelle_temp|Hub temp>hub_temp|Gearbox temp|Apparent power|"
    "Fan power|Wind gust|Pitch speed|Availability %|Energy (kWh)|Wind speed SD|Cut-in wind speed",
}


@pytest.mark.parametrize("case", [str, str.upper, str.lower])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_vendor_headers_match_exactly_the_expected_channels(layout, case):
    columns = dict(entry.partition(">")[::2] for entry in layout.split("|"))
    fits = match_channels({column: case(column) for column in columns})
    actual = {column: channel for channel, group in fits.items() for column in group}
    assert actual == {column: channel for column, channel in columns.items() if channel}
